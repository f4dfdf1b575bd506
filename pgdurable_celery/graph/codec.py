"""JSON as it is stored. Fractions are read as Decimal, so a number loses no digit on its way."""

from __future__ import annotations

import functools
import hashlib
import json
from decimal import Decimal
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_encoder = msgspec.json.Encoder(decimal_format="number")


def dumps(data: object) -> str:
    return _encoder.encode(data).decode()


def size(data: object) -> int:
    return len(_encoder.encode(data))


def digest(data: object) -> str:
    """The same before and after the data is stored, and in whatever order its keys are."""
    text = json.dumps(loads(dumps(data)), sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def loads(text: str | bytes) -> Any:
    return _decoder(Any, Decimal).decode(text)


def load_as(kind: type[T], text: str | bytes, fraction: type = Decimal) -> T:
    decoder: msgspec.json.Decoder[T] = _decoder(kind, fraction)  # type: ignore[arg-type]
    return decoder.decode(text)


@functools.cache
def _decoder(kind: Any, fraction: type) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, float_hook=fraction)
