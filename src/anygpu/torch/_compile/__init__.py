"""Whole graphs of tensors on PyTorch's CPU, from `torch.compile` and from exported files."""
