"""Operator records, tracing, rewriting and memory planning, for no operator in particular."""
