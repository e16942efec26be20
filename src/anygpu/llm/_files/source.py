"""From what a user calls a model to a path on this computer, or to a download."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from anygpu.llm._errors import ModelError, ModelNotFoundError
from anygpu.llm._files import layout
from anygpu.llm._files.progress import Progress

if TYPE_CHECKING:
    from anygpu.llm._files.hub import Download

Source = str | os.PathLike[str]

_HUB_NAME = re.compile(
    r"(?P<prefix>hf:(?://)?|(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/)?"
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?::(?P<tag>[\w./-]+)"
    # After a prefix, the address of the repository's page or of a file in it will do.
    r"|(?(prefix)(?:/(?:tree/main/?|(?:blob|resolve)/main/(?P<file>[\w./-]+\.gguf))?(?:\?.*)?)?))",
    re.ASCII,
)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin", ".pt", ".pth")


class HubName(NamedTuple):
    repository: str
    tag: str | None
    explicit: bool  # written so that it cannot be a path

    @classmethod
    def parse(cls, text: str) -> HubName | None:
        match = _HUB_NAME.fullmatch(text)
        if not match or (not match["prefix"] and match[2].lower().endswith(_FILE_SUFFIXES)):
            return None
        tag = match["tag"] or match["file"]
        # Ollama writes ":latest" where no type was chosen.
        return cls(match["repository"], None if tag == "latest" else tag, bool(match["prefix"]))


def find(source: Source, *, weights: bool = True) -> tuple[Path | Download, str]:
    """A model's GGUF file or folder, or else the download that it needs; and a name for it.

    With `weights=False`, only a tokenizer is wanted. `hf:owner/repo` is never taken as a path.
    """
    text = os.fspath(source)
    if not text or "\0" in text:
        raise ModelNotFoundError(f"{text!r} names no model")
    name = HubName.parse(text) if isinstance(source, str) else None
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path raises for an unknown ~user)
    try:
        if not (name and text.startswith("hf:")) and path.exists():
            return _local(path.absolute(), weights)
        if name is None:
            raise ModelNotFoundError(
                f"{text} does not exist; give a GGUF file, a model folder or a Hugging Face name"
                " such as owner/repo"
            )
        return _on_the_hub(name, weights, path), name.repository
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or text}: {error.strerror}") from None


def locate(source: Source, progress: Progress | bool, *, weights: bool = True) -> tuple[Path, str]:
    """As `find`, with the download done."""
    found, name = find(source, weights=weights)
    return found if isinstance(found, Path) else found.fetch(progress), name


def _on_the_hub(name: HubName, weights: bool, as_path: Path) -> Path | Download:
    from huggingface_hub.errors import HFValidationError

    from anygpu.llm._files import hub, hub_cache  # a quarter of a second of imports

    repository, tag, explicit = name
    try:
        if found := hub_cache.find(repository, tag, weights):
            return found
    except HFValidationError:
        raise ModelNotFoundError(f"{repository} is neither a path nor a valid name") from None
    if not explicit and as_path.parent.is_dir():
        raise ModelNotFoundError(
            f"{as_path} does not exist in the folder {as_path.parent}; if you mean the Hugging Face"
            f" repository, write hf:{as_path.as_posix()}"
        )
    try:
        return hub.Download(repository, tag, weights)
    except hub.UnreachableError:
        if found := hub_cache.find_earlier(repository, tag, weights):
            return found
        raise


def _local(path: Path, weights: bool) -> tuple[Path, str]:
    if not path.is_dir():
        if path.name in (layout.CONFIG, layout.INDEX, layout.TOKENIZER) or (
            layout.safetensors_weights([path.name])
        ):
            return _local(path.parent, weights)
        return path, path.stem
    files = layout.choose_files([file.name for file in path.iterdir()], path, weights=weights)
    return layout.entry_point(path, files), path.resolve().name
