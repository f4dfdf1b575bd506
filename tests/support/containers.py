"""pytest-celery's container interface over local processes, so that its fixtures need no Docker."""

import signal

from pytest_celery import CeleryTestContainer


class LocalContainer(CeleryTestContainer):
    def __init__(self, process, url=None):
        """`process` is None for a server that is the user's own."""
        self._process, self._url = process, url

    @property
    def name(self):
        return self._process.log.stem if self._process else "external"

    id = name

    @property
    def status(self):
        return "running" if self.ready() else "exited"

    @property
    def celeryconfig(self):
        return {"url": self._url, "host_url": self._url}

    def worker_name(self):
        return self.name

    def worker_queue(self):
        return "celery"

    def ready(self):
        return self._process is None or self._process.is_running

    def logs(self):
        return self._process.output()

    def kill(self, signal_name=None, **named):
        self._process.stop(signal.Signals[named.get("signal", signal_name or "SIGKILL")])

    def restart(self, timeout=None):
        self._process.stop()
        self._process.start()

    def reload(self):
        pass
