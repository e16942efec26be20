"""Models from the hub: checked before they are downloaded, and listed and removed afterwards."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from anygpu.llm._errors import ModelError, ModelNotFoundError, printable
from anygpu.llm._families import check_architecture, is_supported
from anygpu.llm._files import Checkpoint, Progress, Source, layout, open_path
from anygpu.llm._files.source import HubName, find


def preview(source: Source, progress: Progress | bool) -> Checkpoint:
    """A model, with no weights downloaded for it."""
    return _previewed(source, progress)[0]


def fetch(
    source: Source, progress: Progress | bool, check: Callable[[Checkpoint], object]
) -> Checkpoint:
    """A model on this computer. `check` may refuse it by its headers, before any download."""
    checkpoint, download = _previewed(source, progress)
    if download is None:
        return checkpoint
    check(checkpoint)
    return download()


def _previewed(
    source: Source, progress: Progress | bool
) -> tuple[Checkpoint, Callable[[], Checkpoint] | None]:
    found, name = find(source)
    if isinstance(found, Path):
        return open_path(found, name), None
    if architecture := found.architecture(progress):
        check_architecture(architecture, name)
    return found.preview(progress), lambda: open_path(found.fetch(progress), name)


@dataclass(frozen=True)
class Downloaded:
    name: str  # that `load` and `remove` know it by
    family: str
    format: str
    file_bytes: int
    path: str


def downloaded() -> list[Downloaded]:
    """The whole models of supported families in the cache, which other programs share."""
    from anygpu.llm._files import hub_cache

    found: dict[str, Downloaded] = {}
    for cached in hub_cache.scan().repos:
        for snapshot in hub_cache.snapshots(cached) if cached.repo_type == "model" else ():
            for model in _models_in(cached.repo_id, snapshot):
                found.setdefault(model.name, model)
    return sorted(found.values(), key=lambda model: model.name.lower())


def _models_in(repository: str, snapshot: Path) -> Iterator[Downloaded]:
    from anygpu.llm._files import hub_cache

    present = hub_cache.files_in(snapshot)
    files = layout.gguf_models(present)
    kinds = [layout.type_of(file) for file in files]
    tags: list[str | None] = [
        kind if kind and kinds.count(kind) == 1 else file
        for file, kind in zip(files, kinds, strict=True)
    ]
    for tag in [None] * bool(layout.safetensors_weights(present)) + tags:
        with suppress(ModelError):  # damaged, or not a language model
            if path := hub_cache.whole_model(repository, snapshot, tag, weights=True, offline=True):
                model, name = open_path(path, repository), f"{repository}:{tag}"
                if is_supported(model.architecture):
                    name = printable(name if tag else repository, 400)
                    yield Downloaded(
                        name, model.architecture, model.format, model.nbytes, str(path)
                    )


def remove(name: str) -> int:
    """Delete a model from the cache, and return the bytes freed."""
    from anygpu.llm._files import hub_cache

    if (parsed := HubName.parse(name)) is None:
        raise ModelError(f"{name} is not a Hugging Face name; only downloads are removed")
    cache = hub_cache.scan()
    if (cached := hub_cache.repository_in(cache, parsed.repository)) is None:
        raise ModelNotFoundError(f"{name} is not downloaded; `anygpu models` lists those that are")
    files = [
        (file.file_path.relative_to(revision.snapshot_path).as_posix(), file)
        for revision in cached.revisions
        for file in revision.files
    ]
    names = {path for path, _ in files}
    models = layout.gguf_models(names)
    count = len(models) + bool(layout.safetensors_weights(names))
    chosen = (
        layout.choose_files(names, f"the cached {parsed.repository}", parsed.tag)
        if parsed.tag
        else []
    )
    if count > 1 and not chosen:
        tags = ", ".join(f":{layout.type_of(model) or printable(model)}" for model in models)
        raise ModelError(f"{name} has {count} models in the cache; remove one at a time: {tags}")
    if count > 1:
        deletion = cache.delete_files(*(file for path, file in files if path in chosen))
        deletion.execute()
        return deletion.expected_freed_size
    # The library finds a revision by its hash alone, which a fork of the repository may share.
    only = replace(cache, repos=frozenset([cached]))
    deletion = only.delete_revisions(*(revision.commit_hash for revision in cached.revisions))
    deletion.execute()
    return deletion.expected_freed_size
