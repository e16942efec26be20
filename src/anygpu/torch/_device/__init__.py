"""PyTorch's eager device "anygpu". PyTorch keeps the metadata and runs autograd; we do the work."""
