"""The Workflows tab and the metrics, added to an unchanged Flower."""

from __future__ import annotations

from pathlib import Path

import prometheus_client
from flower import urls
from tornado import template, web

from pgdurable_celery.client.durable import Durable
from pgdurable_celery.flower import pages
from pgdurable_celery.flower.metrics import Collector

_HERE = Path(__file__).parent
_TAB = """<li class="nav-item"><a class="nav-link{% if active_tab == 'workflows' %} active{% end %}"
  href="{{ reverse_url('workflows') }}">Workflows</a></li>"""


class _Templates(template.Loader):
    def _create_template(self, name: str) -> template.Template:
        ours = _HERE / "templates" / name
        source = (ours if ours.exists() else Path(self.root) / name).read_text("utf-8")
        if name == "navbar.html":
            source = source.replace("</ul>", f"{_TAB}</ul>", 1)
        return template.Template(source, name, self)


def install(durable: Durable) -> None:
    """Call this before Flower's own command runs."""
    given, run = {"durable": durable}, r"/workflows/([0-9a-f]{8})"
    urls.settings["template_loader"] = _Templates(urls.settings["template_path"])
    urls.handlers[:0] = [
        web.url(r"/workflows", pages.Runs, given, "workflows"),
        web.url(run, pages.OneRun, given, "workflow"),
        web.url(rf"{run}/state", pages.State, given),
        web.url(rf"{run}/nodes/([0-9a-f]{{8}})", pages.OneNode, given),
        web.url(rf"{run}/(signal|cancel|resume)", pages.Action, given),
        web.url(
            r"/workflows/static/(.*)",
            web.StaticFileHandler,
            {"path": str(_HERE / "static")},
            "workflows-static",
        ),
    ]
    prometheus_client.REGISTRY.register(Collector(durable._gateway))
