"""What a function's expressions have in place of enums, sets and models.

A run stores no classes, and any worker must be able to advance it. These behave as the originals do, or else raise.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from msgspec import Struct

from pgdurable_celery.errors import BadValue


class MemberName(Struct, frozen=True):
    """All that is stored of an enum's member, besides its value."""

    #: Its class, as `module:name`. A script's module is left out, since a worker has another name for it.
    kind: str
    name: str
    text: str
    #: Its class is also `str` or `int`.
    is_mixed: bool

    def find(self) -> enum.Enum | None:
        """The real member, if this process has loaded its class. Nothing is imported."""
        module, _, path = self.kind.partition(":")
        found: Any = sys.modules.get(module or "__main__")
        for part in path.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        return found.__members__.get(self.name) if isinstance(found, enum.EnumType) else None


class Member:
    """A member of an enum."""

    stored: MemberName
    value: Any

    @staticmethod
    def make(stored: MemberName, value: Any) -> Member:
        member = _MIXED[type(value)](value) if stored.is_mixed and type(value) in _MIXED else _PlainMember()
        member.stored, member.value = stored, value
        return member

    @staticmethod
    def name_of(real: enum.Enum) -> MemberName:
        kind = f"{type(real).__module__.removeprefix('__main__')}:{type(real).__qualname__}"
        return MemberName(kind, str(real.name), str(real), isinstance(real, str | int))

    @property
    def name(self) -> str:
        return self.stored.name

    def is_same(self, other: object) -> bool:
        """A script's enum has a module on a worker, and none where it was started."""
        if not isinstance(other, Member) or self.name != other.name:
            return False
        shorter, longer = sorted((self.stored.kind, other.stored.kind), key=len)
        return shorter == longer or (shorter.startswith(":") and longer.endswith(shorter))

    def __str__(self) -> str:
        return self.stored.text

    def __repr__(self) -> str:
        return f"<{self.stored.kind.replace(':', '.').rpartition('.')[2]}.{self.name}: {self.value!r}>"

    def __format__(self, spec: str) -> str:
        is_its_value = self.stored.is_mixed and str(self.value) == self.stored.text
        return format(self.value if is_its_value else self.stored.text, spec)


class _PlainMember(Member):
    __eq__ = Member.is_same

    def __hash__(self) -> int:
        return hash(self.name)


_MIXED: dict[type, type[Any]] = {base: type(base.__name__, (Member, base), {}) for base in (str, int)}


class Members(set[Any]):
    """A set. Its order is the same in every process, so that a replayed step comes to the same work."""

    def __iter__(self) -> Iterator[Any]:
        members = [*super().__iter__()]
        try:
            return iter(sorted(members))
        except TypeError:
            return iter(sorted(members, key=repr))

    def __repr__(self) -> str:
        return f"{{{', '.join(map(repr, self))}}}" if self else "set()"


Members.__name__ = "set"  # For Python's error messages.


class Record:
    """A model, a dataclass or a named tuple."""

    #: The key or the index of each field that is not stored under its own name.
    attributes: Mapping[str, str | int]

    @staticmethod
    def make(fields: dict[str, Any] | tuple[Any, ...], attributes: Mapping[str, str | int]) -> Record:
        record: Record = _RECORDS[type(fields)](fields)
        record.attributes = attributes
        return record

    @property
    def fields(self: Any) -> Any:
        return dict(self) if isinstance(self, dict) else tuple(self)

    def __repr__(self) -> NoReturn:
        raise BadValue("a run keeps a model's fields and not its class, so it has no text: format its fields")


_RECORDS: dict[type, type[Any]] = {base: type("model", (Record, base), {}) for base in (dict, tuple)}
