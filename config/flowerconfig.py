"""Flower settings: `pgdurable flower --conf=config/flowerconfig.py`."""

import os

# Loopback, unless a container needs more. Set FLOWER_BASIC_AUTH=user:password before opening it wider.
address = os.environ.get("FLOWER_ADDRESS", "127.0.0.1")

# Every node is a task, and Flower keeps tasks in memory.
max_tasks = 50_000

# Containers come back under new names.
purge_offline_workers = 600
