"""Interleavings of the real coordinator and SQL functions, chosen commit by commit."""
