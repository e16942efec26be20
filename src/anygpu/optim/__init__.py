"""Optimizers over pytrees of arrays, with PyTorch's names and mathematics."""

from anygpu.optim._optimizers import SGD, Adam, AdamW, Optimizer
from anygpu.optim._scaling import GradScaler, clip_grad_norm, clip_grad_value

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "GradScaler",
    "Optimizer",
    "clip_grad_norm",
    "clip_grad_value",
]
