"""The array, and the operators that every other one builds on."""
