"""Celery: the node tasks, the coordinator chord, and what a worker's main process does for them."""
