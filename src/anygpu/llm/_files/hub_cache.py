"""Models already in the Hugging Face cache, found with no network and no heavy import."""

import json
from contextlib import suppress
from pathlib import Path

from anygpu.llm._errors import ModelError
from anygpu.llm._files import layout
from anygpu.llm._files.settings import Settings


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def entry_point(folder: Path, files: list[str]) -> Path:
    """What to open, given the files that `choose_files` picked."""
    return folder / files[0] if files and files[0].lower().endswith(".gguf") else folder


def find(repository: str, tag: str | None, weights: bool) -> Path | None:
    """The model, if a cached revision has all of its files. The main branch's comes first."""
    root = cache_folder() / f"models--{repository.replace('/', '--')}"
    main = root / "refs" / "main"
    commit = main.read_text(errors="replace").strip() if main.is_file() else None
    snapshots = sorted(root.glob("snapshots/*"), key=lambda path: path.name != commit)
    for snapshot in snapshots:
        if snapshot.name != commit and not _listing_path(snapshot).exists():
            continue  # another program asked for this revision, which may be of any branch
        if files := _complete_files(snapshot, tag, weights):
            return entry_point(snapshot, files)
    return None


def remember_listing(snapshot: Path, names: list[str]) -> None:
    """Record what the repository holds, to tell later a file it lacks from one not yet fetched."""
    with suppress(OSError):  # a read-only cache still works
        _listing_path(snapshot).write_text(json.dumps({"files": names}))


def _listing_path(snapshot: Path) -> Path:
    return snapshot.parent.parent / f"anygpu-{snapshot.name}.json"


def _complete_files(snapshot: Path, tag: str | None, weights: bool) -> list[str]:
    present = {p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file()}
    try:
        listing = Settings.from_json(_listing_path(snapshot)).texts("files")
    except ModelError:
        # Another program filled this snapshot, perhaps with the weights alone.
        listing = [*present]
        if layout.safetensors_weights(present):
            listing += [layout.CONFIG, layout.TOKENIZER]
            if weights and _is_encoder(snapshot):  # whose pooling transformers does not fetch
                listing += [layout.MODULES, layout.POOLING]
    try:
        files = layout.choose_files(listing, snapshot, tag, weights=weights)
    except ModelError:
        return []
    return files if present.issuperset(files) else []


def _is_encoder(snapshot: Path) -> bool:
    with suppress(ModelError):
        return bool(Settings.from_json(snapshot / layout.CONFIG).get("model_type") == "bert")
    return False
