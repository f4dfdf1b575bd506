"""The Workflows tab and the metrics, added to an unchanged Flower."""

from __future__ import annotations

from pathlib import Path

import prometheus_client
from flower import urls
from tornado import template, web

from pgdurable_celery.client.durable import Durable
from pgdurable_celery.flower import lists
from pgdurable_celery.flower.dialogs import forks, runs, settings
from pgdurable_celery.flower.dialogs.actions import ACTIONS
from pgdurable_celery.flower.metrics import Collector, Metrics
from pgdurable_celery.flower.run import page

_HERE = Path(__file__).parent
_TAB = """<li class="nav-item"><a class="nav-link{% if active_tab == 'workflows' %} active{% end %}"
  href="{{ reverse_url('workflows') }}">Workflows</a></li>"""
# A node's task id begins with its run's id.
_RUN_LINK = """{% from pgdurable_celery.worker.tickets import is_work_id %}{% if is_work_id(task.uuid, task.name) %}
<div class="detail-row"><dt>Workflow run</dt>
  <dd><a href="{{ reverse_url('workflow', task.uuid[:8]) }}">{{ task.uuid[:8] }}</a></dd></div>{% end %}"""
#: What is put in Flower's own templates, and before what.
_ADDED = {"navbar.html": (_TAB, "</ul>"), "task.html": (_RUN_LINK, '<div class="detail-row')}


class _Templates(template.Loader):
    def _create_template(self, name: str) -> template.Template:
        ours = _HERE / "templates" / name
        source = (ours if ours.exists() else Path(self.root) / name).read_text("utf-8")
        if name in _ADDED:
            added, before = _ADDED[name]
            source = source.replace(before, added + before, 1)
        return template.Template(source, name, self)


def install(durable: Durable) -> None:
    """Call this before Flower's own command runs."""
    given, run = {"durable": durable}, r"/workflows/([0-9a-f]{8})"
    collector = Collector(durable._gateway)
    urls.settings["template_loader"] = _Templates(urls.settings["template_path"])
    urls.handlers[:0] = [
        web.url(r"/workflows/", lists.Runs, given),
        web.url(r"/workflows", lists.Runs, given, "workflows"),
        web.url(rf"/workflows/(all|[0-9a-f]{{8}})/({'|'.join(ACTIONS)})", runs.OfRuns, given),
        web.url(r"/workflows/definitions", lists.Definitions, given, "workflow-definitions"),
        web.url(r"/workflows/schedules", lists.Schedules, given, "workflow-schedules"),
        web.url(r"/workflows/schedules/(pause|resume|run|delete)", settings.OfSchedule, given),
        web.url(r"/workflows/limits", lists.Limits, given, "workflow-limits"),
        web.url(r"/workflows/limits/(set|reset)", settings.OfLimit, given),
        web.url(run, page.OneRun, given, "workflow"),
        web.url(rf"{run}/state", page.State, given),
        web.url(rf"{run}/download/(input|output|item|result|variable)", page.Download, given),
        web.url(rf"{run}/fork", forks.Fork, given),
        web.url(
            r"/workflows/static/(.*)",
            web.StaticFileHandler,
            {"path": str(_HERE / "static")},
            "workflows-static",
        ),
        web.url(r"/metrics", Metrics, {"collector": collector}),
    ]
    prometheus_client.REGISTRY.register(collector)
