"""One module for each operator family, with a list named `CASES`. New ones are found by name."""
