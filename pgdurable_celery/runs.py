"""The path from which the first release's users import these."""

from pgdurable_celery.client.runs import Run
from pgdurable_celery.reporting.reports import AttemptReport, LoopReport, MapReport

__all__ = ["AttemptReport", "LoopReport", "MapReport", "Run"]
