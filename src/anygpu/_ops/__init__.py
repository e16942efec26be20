"""The primitive operators, a folder each."""
