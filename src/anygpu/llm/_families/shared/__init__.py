"""The blocks that families are built from."""
