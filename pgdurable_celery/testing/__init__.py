"""Testing workflows in process, with no worker or broker. pytest users get the `workflows` fixture."""

from pgdurable_celery.testing.harness import Harness

__all__ = ["Harness"]
