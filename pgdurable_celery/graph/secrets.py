"""`{secret.NAME}` in an HTTP node. The database holds only a stand-in, which a worker replaces."""

from __future__ import annotations

import re
import uuid


def mark(handle: uuid.UUID) -> str:
    """The start of a run's stand-ins. It cannot be guessed, so that no input or response can ask for a secret."""
    return f"secret-{uuid.uuid5(handle, 'secret').hex}"


def stand_in(handle: uuid.UUID, name: str) -> str:
    """What is stored in a secret's place. It has only characters that no escaping changes."""
    return f"{mark(handle)}-{name}-"


def pattern(secret_mark: str) -> re.Pattern[str]:
    return re.compile(rf"{secret_mark}-(\w+)-")
