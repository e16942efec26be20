"""From what a user calls a model to a path on this computer."""

import os
import re
from pathlib import Path

from anygpu.llm._errors import ModelError, ModelNotFoundError
from anygpu.llm._files import hub_cache, layout
from anygpu.llm._files.progress import Progress

Source = str | os.PathLike[str]

_REPOSITORY = re.compile(r"(hf:)?(\w[\w.-]*/\w[\w.-]*)(?::([\w./-]+))?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin", ".pt", ".pth")


def locate(source: Source, progress: Progress | bool, *, weights: bool = True) -> tuple[Path, str]:
    """A model's GGUF file or folder, and a name for it; downloaded first if need be.

    With `weights=False`, only a tokenizer is wanted. `hf:owner/repo` is never taken as a path.
    """
    text = os.fspath(source)
    if not text or "\0" in text:
        raise ModelNotFoundError(f"{text!r} names no model")
    match = _REPOSITORY.fullmatch(text) if isinstance(source, str) else None
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path raises for an unknown ~user)
    try:
        if not (match and match[1]) and path.exists():
            return _local(path.absolute(), weights)
        if not match or (not match[1] and match[2].lower().endswith(_FILE_SUFFIXES)):
            raise ModelNotFoundError(
                f"{text} does not exist; give a GGUF file, a model folder or a Hugging Face name"
                " such as owner/repo"
            )
        explicit, repository, tag = match.groups()
        if found := hub_cache.find(repository, tag, weights):
            return found, repository
        if not explicit and path.parent.is_dir():
            raise ModelNotFoundError(
                f"{text} does not exist in the folder {path.parent}; if you mean the Hugging Face"
                f" repository, write hf:{text}"
            )
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or text}: {error.strerror}") from None

    from anygpu.llm._files.hub import download  # half a second of imports

    return download(repository, tag, weights, progress), repository


def _local(path: Path, weights: bool) -> tuple[Path, str]:
    if not path.is_dir():
        if path.name in (layout.CONFIG, layout.INDEX, layout.TOKENIZER) or (
            layout.safetensors_weights([path.name])
        ):
            return _local(path.parent, weights)
        return path, path.stem
    files = layout.choose_files([file.name for file in path.iterdir()], path, weights=weights)
    return hub_cache.entry_point(path, files), path.resolve().name
