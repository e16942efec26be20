"""Reverse-mode differentiation. The rules stand beside their operators."""
