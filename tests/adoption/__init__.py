"""Celery's own calls as runs. tests/parity compares them with plain Celery."""
