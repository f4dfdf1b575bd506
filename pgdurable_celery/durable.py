"""The path from which the first release's users import these."""

from pgdurable_celery.client.durable import Durable
from pgdurable_celery.client.starts import Workflow

__all__ = ["Durable", "Workflow"]
