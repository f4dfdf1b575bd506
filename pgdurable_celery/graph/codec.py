"""JSON as it is stored. Fractions are read as Decimal, so a number loses no digit on its way."""

from __future__ import annotations

import functools
from decimal import Decimal
from typing import Any, TypeVar, cast

import msgspec

T = TypeVar("T")

_encoder = msgspec.json.Encoder(decimal_format="number")


def dumps(data: object) -> str:
    return _encoder.encode(data).decode()


def loads(text: str | bytes) -> Any:
    return _decoder(Any).decode(text)


def load_as(kind: type[T], text: str | bytes) -> T:
    return cast(T, _decoder(cast(Any, kind)).decode(text))


@functools.cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, float_hook=Decimal)
