"""Generations, and the stamp that shows them: `<run>::<generation>[::<node>::<generation>...]`."""

from __future__ import annotations

import re

from pgdurable_celery.graph.plan import Place, node_id

#: One count for each of `Place.scopes`. For one node, a later generation compares greater.
Generation = tuple[int, ...]

_STAMP = re.compile(r"[^:]+::[0-9]{1,18}(::[^:]+::[0-9]{1,18})*")


def descend(generation: Generation, child: Place) -> Generation:
    """The generation in which a child is entered: each scope that it opens begins at 1."""
    return generation + (1,) * (len(child.scopes) - len(generation))


def stamp(run_id: str, place: Place, generation: Generation) -> str:
    owners = [run_id, *map(node_id, place.scopes[1:])]
    return "::".join(f"{owner}::{count}" for owner, count in zip(owners, generation, strict=True))


def read_stamp(text: object) -> Generation | None:
    if not isinstance(text, str) or not _STAMP.fullmatch(text):
        return None
    return tuple(map(int, text.split("::")[1::2]))
