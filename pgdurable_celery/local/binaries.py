"""Finding a server's programs: installed ones if they will do, else conda-forge's."""

from __future__ import annotations

import asyncio
import fcntl
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from pgdurable_celery.errors import DurableError

POSTGRES_VERSIONS = range(15, 19)


def postgres(version: int | None = None) -> Path:
    """The folder that holds `postgres` and `initdb`."""
    on_path = shutil.which("postgres")
    packaged = [*Path("/usr/lib/postgresql").glob("*/bin"), *Path("/usr").glob("pgsql-*/bin")]
    for folder in [*([Path(on_path).resolve().parent] if on_path else []), *sorted(packaged, reverse=True)]:
        if _major_version(folder) in ([version] if version else POSTGRES_VERSIONS):
            return folder
    return fetch(f"postgresql={version or POSTGRES_VERSIONS[-1]}")


def redis() -> Path:
    installed = shutil.which("redis-server") or shutil.which("valkey-server")
    return Path(installed) if installed else fetch("valkey-server") / "valkey-server"


def _major_version(folder: Path) -> int | None:
    # Root runs the server as nobody, who cannot reach into a private home.
    is_reachable = os.geteuid() != 0 or all(each.stat().st_mode & 0o001 for each in (folder, *folder.parents))
    if not (is_reachable and (folder / "initdb").exists() and (folder / "postgres").exists()):
        return None
    printed = subprocess.run(
        [folder / "postgres", "--version"], capture_output=True, text=True, check=False
    ).stdout
    found = re.search(r"\) (\d+)", printed)
    return int(found[1]) if found else None


def _cache() -> Path:
    if os.geteuid() == 0:
        return Path("/var/cache/pgdurable")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pgdurable"


def fetch(package: str) -> Path:
    """Install a conda-forge package into the cache, once, and return its bin folder."""
    prefix = _cache() / package.replace("=", "-")
    done = prefix / ".complete"
    if done.exists():
        return prefix / "bin"
    if importlib.util.find_spec("rattler") is None:
        raise DurableError(
            f"{package} is not installed: install it, give its URL, or add this package's `servers` extra to have it fetched"
        )
    prefix.parent.mkdir(parents=True, exist_ok=True)
    prefix.parent.chmod(0o755)
    with (prefix.parent / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            print(f"Fetching {package} from conda-forge into {prefix}", file=sys.stderr)  # noqa: T201
            shutil.rmtree(prefix, ignore_errors=True)
            if subprocess.run(
                [sys.executable, "-m", __name__, package, prefix], umask=0o022, check=False
            ).returncode:
                raise DurableError(f"could not fetch {package} from conda-forge: install it, or give its URL")
            done.touch()
    return prefix / "bin"


async def _install(package: str, prefix: Path) -> None:
    import rattler  # noqa: PLC0415 - an extra

    downloads = prefix.parent / "downloads"
    gateway = rattler.Gateway(cache_dir=downloads / "index")
    records = await rattler.solve(
        ["conda-forge"], [package], gateway, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, cache_dir=downloads, show_progress=False)
    shutil.rmtree(downloads)


if __name__ == "__main__":
    asyncio.run(_install(sys.argv[1], Path(sys.argv[2])))
    os._exit(0)  # py-rattler has been seen to crash while the interpreter shuts down.
