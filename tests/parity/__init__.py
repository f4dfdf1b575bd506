"""Celery itself is the oracle: the same tasks run by plain Celery and as nodes, on one real worker."""
