"""PyTorch models on any device: `torch.compile(model, backend="anygpu")`, and exported files.

The backend is for inference, with the model and its tensors on PyTorch's CPU. Its `options` are:

- `device`: a name such as "vulkan", or a `Device`. By default `$ANYGPU_DEVICE`, else the best.
- `precision`: "exact" (the default), or "fast" for float16 products with float32 sums.
- `strict`: if True, an operator that we lack is an error, rather than a warning and run by PyTorch.
- `frozen`: if True, you promise not to change the weights, and calls do not read them to check.
"""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    from anygpu._errors import install_command

    raise ModuleNotFoundError(f"anygpu.torch needs PyTorch: {install_command('torch')}") from error

from anygpu.torch._compile.loading import load

__all__ = ["load"]
