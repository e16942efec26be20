"""Convolution, pooling and resampling, on arrays of shape (batch, channels, *space)."""
