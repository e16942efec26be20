"""PyTorch models on any device: `torch.compile(model, backend="anygpu")`, and exported files."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    from anygpu._errors import install_command

    raise ModuleNotFoundError(f"anygpu.torch needs PyTorch: {install_command('torch')}") from error

from anygpu.torch._loading import load

__all__ = ["load"]
