"""A standby, and an address on loopback that a test can point elsewhere or make silent."""

import contextlib
import ctypes
import socket
import struct
import subprocess
import threading

from psycopg.conninfo import conninfo_to_dict

from pgdurable_celery.local import servers
from tests.support.programs import program
from tests.support.site import Site
from tests.support.waiting import until

_SO_ATTACH_FILTER, _SO_DETACH_FILTER = 26, 27
#: A socket filter of one instruction, "return 0". Linux then drops each packet before TCP has seen it.
_DROP_ALL = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))


@contextlib.contextmanager
def standby_of(primary):
    copy = program(Site(primary.url), "pg_basebackup")
    with servers.scratch_folder() as folder:
        options = ["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        owner = servers.unprivileged_owner(folder)
        subprocess.run([copy, *options, f"--dbname={primary.url}"], cwd=folder, check=True, **owner)
        with servers.serving(folder, copy.parent, fsync="off") as standby:
            # A primary that stops before the standby has attached takes its last commits with it.
            until(lambda: Site(primary.url).rows("SELECT FROM pg_stat_replication WHERE state = 'streaming'"))
            yield standby


def promote(standby):
    assert Site(standby.url).value("SELECT pg_promote()")


class Proxy:
    def __init__(self, server):
        #: Where new connections go.
        self.server = server
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self._links, self._silent = set(), set()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server = None
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.hang_up()

    def hang_up(self):
        for link in list(self._links):
            self._close(link)

    def drop_packets(self):
        """Of the present connections, for good. Neither of their ends is told."""
        for link in list(self._links):
            self._silent.add(link)
            with contextlib.suppress(OSError):
                _deafen(link[0])

    @contextlib.contextmanager
    def unreachable(self):
        """Meanwhile no new connection is answered either."""
        _deafen(self._listener)
        self.drop_packets()
        try:
            yield
        finally:
            self._listener.setsockopt(socket.SOL_SOCKET, _SO_DETACH_FILTER, 0)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._links.add(link := (client, upstream := socket.socket(socket.AF_UNIX)))
                where = conninfo_to_dict(self.server.url) if self.server else {"host": "", "port": ""}
                if upstream.connect_ex(f"{where['host']}/.s.PGSQL.{where['port']}"):
                    self._close(link)
                    continue
                for source, sink in (link, link[::-1]):
                    threading.Thread(target=self._pump, args=(link, source, sink), daemon=True).start()

    def _pump(self, link, source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(65536)) and link not in self._silent:
                sink.sendall(data)
        if link not in self._silent:
            self._close(link)

    def _close(self, link):
        self._links.discard(link)
        for end in link:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def _deafen(end):
    end.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(_DROP_ALL)))
