"""Where the first release had these."""

from pgdurable_celery.client.durable import Durable
from pgdurable_celery.client.starts import Workflow

__all__ = ["Durable", "Workflow"]
