"""Models in the Hugging Face cache, as `huggingface_hub` reports them with no network."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import (
    CachedRepoInfo,
    HFCacheInfo,
    constants,
    get_cached_repo_tree,
    scan_cache_dir,
    snapshot_download,
)
from huggingface_hub.errors import CachedRepoTreeNotFoundError, CacheNotFound

from anygpu.llm._errors import ModelError
from anygpu.llm._files import layout
from anygpu.llm._files.names import ENCODERS, VISION_ENCODERS, gguf_architecture
from anygpu.llm._files.settings import Settings


def find(repository: str, tag: str | None, weights: bool) -> Path | None:
    """The model, if the main branch's cached revision has all of its files."""
    try:
        snapshot = snapshot_download(repository, local_files_only=True, allow_patterns=[])
    except FileNotFoundError:
        return None
    return whole_model(repository, Path(snapshot), tag, weights)


def find_earlier(repository: str, tag: str | None, weights: bool) -> Path | None:
    """For when the hub is out of reach: also in revisions that the main branch has left behind."""
    for snapshot in snapshots(repository_in(scan(), repository)):
        if found := whole_model(repository, snapshot, tag, weights, offline=True):
            return found
    return None


def scan() -> HFCacheInfo:
    try:
        return scan_cache_dir(constants.HF_HUB_CACHE)
    except CacheNotFound:
        return HFCacheInfo(0, frozenset(), frozenset(), [])


def repository_in(cache: HFCacheInfo, name: str) -> CachedRepoInfo | None:
    return next((r for r in cache.repos if (r.repo_type, r.repo_id) == ("model", name)), None)


def snapshots(cached: CachedRepoInfo | None) -> Iterator[Path]:
    """The main branch's, then those of no branch or tag."""
    revisions = cached.revisions if cached else ()
    for revision in sorted(revisions, key=lambda r: ("main" not in r.refs, -r.last_modified)):
        if "main" in revision.refs or not revision.refs:
            yield revision.snapshot_path


def files_in(snapshot: Path) -> set[str]:
    return {p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file()}


def whole_model(
    repository: str, snapshot: Path, tag: str | None, weights: bool, offline: bool = False
) -> Path | None:
    """`offline`, a model may lack the files that only pictures and truncation need."""
    present = files_in(snapshot)
    try:
        listing = [file.path for file in get_cached_repo_tree(repository, revision=snapshot.name)]
    except CachedRepoTreeNotFoundError:
        # Another program filled this snapshot, perhaps with the weights alone.
        listing = [*present]
        if layout.safetensors_weights(present):
            listing += [layout.CONFIG, layout.TOKENIZER]
            kind = _model_type(snapshot) if weights else ""
            if gguf_architecture(kind) in ENCODERS:  # whose pooling transformers does not fetch
                listing += [layout.MODULES, layout.POOLING] + [layout.TEXT_RULES[0]] * (not offline)
            if kind in VISION_ENCODERS and not offline and present.isdisjoint(layout.PROCESSORS):
                listing += layout.PROCESSORS
    with suppress(ModelError):
        files = layout.choose_files(listing, snapshot, tag, weights=weights)
        has_weights = bool(set(files) - {*layout.SMALL_FILES, layout.INDEX})
        if files and present.issuperset(files) and (has_weights or not weights):
            return layout.entry_point(snapshot, files)
    return None


def _model_type(snapshot: Path) -> str:
    with suppress(ModelError):
        return Settings.from_json(snapshot / layout.CONFIG).text("model_type")
    return ""
