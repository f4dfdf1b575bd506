"""Celery's own calls as runs: `delay`, `apply_async`, `send_task` and canvases.

Celery makes every message, in the caller and in the worker, so ids, results, links and errbacks are its own. Only
the last step differs: a message is stored in place of being published (`intercepting`), and a node runs it.

The messages of one call become one graph, with nodes for those that are expected to follow (`planning`). What a task
then really sends on is stored with its outcome (`outbox`). If that is not what was expected, as after `self.replace`,
its node returns a new graph. A chord's members report to the database, and a step behind them passes their reports to the
result backend all at once (`chords`).
"""
