"""`x @ weight.T` on packed weights."""
