"""PyTorch models on any device: `torch.compile(model, backend="anygpu")`, and exported files."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("anygpu.torch needs PyTorch: pip install 'anygpu[torch]'") from error

from anygpu.torch._loading import load

__all__ = ["load"]
