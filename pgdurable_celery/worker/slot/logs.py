"""Putting the run and the node on what is logged while a node's task runs."""

from __future__ import annotations

import copy
import logging

from celery import current_task
from celery.utils.log import ColorFormatter

from pgdurable_celery.worker.tickets import Ticket


def install() -> None:
    """Every handler's records get the attributes. Only Celery's own formats are changed to show them."""
    loggers = map(logging.getLogger, ("", "celery", "celery.task"))
    for handler in {each for logger in loggers for each in logger.handlers}:
        handler.addFilter(_add_attributes)
        if isinstance(handler.formatter, ColorFormatter):
            handler.setFormatter(_Prefixing(handler.formatter))


def _add_attributes(record: logging.LogRecord) -> bool:
    request = current_task.request if current_task else None
    ticket = Ticket.of(request) if request else None
    record.pgdurable_run, record.pgdurable_node = (ticket.run, ticket.node) if ticket else (None, None)
    return True


class _Prefixing(logging.Formatter):
    def __init__(self, inner: logging.Formatter) -> None:
        super().__init__()
        self._inner = inner

    def format(self, record: logging.LogRecord) -> str:
        if run := getattr(record, "pgdurable_run", None):
            record, node = copy.copy(record), vars(record)["pgdurable_node"]
            record.msg, record.args = f"[run {run} node {node}] {record.getMessage()}", None
        return self._inner.format(record)
