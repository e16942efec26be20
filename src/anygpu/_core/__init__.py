"""The array, its dtypes and layouts, and how an operator is applied."""
