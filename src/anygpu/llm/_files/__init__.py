"""Model files: GGUF, safetensors folders and Hugging Face names, opened as one `Checkpoint`."""

from pathlib import Path

from anygpu.llm._files.checkpoint import Checkpoint, SamplingDefaults
from anygpu.llm._files.folder import open_folder
from anygpu.llm._files.gguf import open_gguf
from anygpu.llm._files.progress import Progress
from anygpu.llm._files.settings import Settings
from anygpu.llm._files.source import Source, locate
from anygpu.llm._files.tensor import Tensor

__all__ = [
    "Checkpoint",
    "Progress",
    "SamplingDefaults",
    "Settings",
    "Source",
    "Tensor",
    "open_checkpoint",
    "open_path",
]


def open_checkpoint(source: Source, progress: Progress | bool = True) -> Checkpoint:
    """Read and check a model's headers. No weight is read and no file is held open.

    `source` is a GGUF file (any part of a split one), a safetensors folder, `owner/repo` or
    `owner/repo:Q4_K_M`. A download reports to `progress`: a callback, True for a bar on stderr,
    or False. Every expected failure is a `ModelError`.
    """
    return open_path(*locate(source, progress))


def open_path(path: Path, name: str) -> Checkpoint:
    return open_folder(path, name) if path.is_dir() else open_gguf(path)
