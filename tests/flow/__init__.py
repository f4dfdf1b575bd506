"""Limits, priority, fairness and debounce, on real workers."""
