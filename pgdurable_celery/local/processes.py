"""Child processes that never outlive their parent, however it ends."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pgdurable_celery.errors import DurableError

# Reading the pipe ends when the parent closes it or dies, SIGKILL included. Then the child is asked
# to stop, and what is left of its group is killed.
_WATCHER = """
read -r _
kill -CONT -"$1"; kill -"$2" "$1"
for _ in $(seq 50); do kill -0 "$1" || break; sleep 0.1; done
kill -KILL -"$1"
"""


class NotStarted(DurableError):
    """A process did not come up. The message ends with its log."""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Process:
    """A command in a process group of its own, with its output in a log file."""

    def __init__(
        self,
        command: Sequence[str | Path],
        log: Path,
        *,
        is_ready: Callable[[], object],
        stop_signal: signal.Signals = signal.SIGTERM,
        environment: Mapping[str, str] | None = None,
        **popen: Any,
    ) -> None:
        self.command = [str(part) for part in command]
        self.log = log
        self._is_ready = is_ready
        self._stop_signal = stop_signal
        self._options = {"env": {**os.environ, **(environment or {})}, **popen}
        self._log_start = 0
        self._child: subprocess.Popen[bytes] | None = None
        self._watcher: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        assert self._child
        return self._child.pid

    @property
    def is_running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def output(self) -> str:
        """What it has logged since it was last started."""
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")

    def start(self, timeout: float = 60) -> None:
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self._child = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._options,
            )
        self._watcher = subprocess.Popen(
            [
                "/bin/sh",
                "-c",
                _WATCHER,
                "pgdurable-watcher",
                str(self.pid),
                self._stop_signal.name.removeprefix("SIG"),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        give_up_at = time.monotonic() + timeout
        while not self._is_ready():
            if not self.is_running or time.monotonic() > give_up_at:
                raise NotStarted(
                    f"{' '.join(self.command[:5])} did not start. Its log ends:\n{self.output()[-3000:]}"
                )
            time.sleep(0.02)

    def wait(self) -> int:
        assert self._child
        return self._child.wait()

    def send(self, number: signal.Signals) -> None:
        """Send a signal to the whole process group."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def stop(self, how: signal.Signals | None = None, timeout: float = 10) -> None:
        if self._child is None:
            return
        if how != signal.SIGKILL:
            self._child.send_signal(how or self._stop_signal)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(timeout)
        self.send(signal.SIGKILL)
        self._child.wait()
        if self._watcher:
            self._watcher.kill()
            self._watcher.communicate()
        self._child = self._watcher = None

    def kill(self) -> None:
        self.stop(signal.SIGKILL)


def worker(
    app: str, log: Path, environment: Mapping[str, str], *arguments: str, cwd: Path | None = None
) -> Process:
    """A Celery worker, not yet started."""
    command = [
        sys.executable,
        "-m",
        "celery",
        "-A",
        app,
        "worker",
        "--loglevel=INFO",
        "--without-mingle",
        "--without-gossip",
        *arguments,
    ]
    process: Process = Process(
        command, log, is_ready=lambda: " ready." in process.output(), environment=environment, cwd=cwd
    )
    return process


def flower(app: str, log: Path, environment: Mapping[str, str], port: int, *arguments: str) -> Process:
    """`pgdurable flower` on loopback, not yet started."""
    options = ["--address=127.0.0.1", f"--port={port}", *arguments]
    command = [sys.executable, "-m", "pgdurable_celery", "-A", app, "flower", *options]
    return Process(command, log, is_ready=lambda: is_listening(port), environment=environment)
