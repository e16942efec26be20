"""Runs a model family in batched steps over paged memory."""
