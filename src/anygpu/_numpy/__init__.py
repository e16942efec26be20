"""NumPy's functions, as plain array code over the primitives."""
