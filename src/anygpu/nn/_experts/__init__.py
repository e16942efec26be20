"""Mixtures of experts: routing, and products with the experts that each token chose."""
