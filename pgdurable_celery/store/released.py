"""Running on schema versions 1 and 2, from the deploy until `pgdurable migrate`.

All that the code knows of those versions is here.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from pgdurable_celery.errors import SchemaError
from pgdurable_celery.graph import configs
from pgdurable_celery.graph.plan import Place, Plan
from pgdurable_celery.settings import DEFAULT_NAMESPACE

LAST_VERSION = 2

#: What stands in for each function that they lack. Those that they have lack all named arguments.
STAND_INS = {
    "_beat": "SELECT json_build_object('version', df._schema_version(), 'pids', pids) "
    "FROM df._heartbeat($1, $2, $3, $4, $5) pids WHERE pids IS NOT NULL",
    "_is_undecided": "SELECT 'false', $1::text, $2::text, $3::text",
    "_stall": "SELECT 'null', $1::text, $2::text, $3::text",
    "_suspects": "SELECT '{}'",
}

_ENDS_WITH = {
    ("RACE", "left"), ("RACE", "right"), ("THEN", "right"), ("IF", "left"), ("IF", "right"),
    ("TIMEOUT", "left"), ("COMPENSATE", "left"), ("CATCH", "right"),
}  # fmt: skip


def refuse_new_features(arguments: Mapping[str, object]) -> None:
    if arguments.get("namespace", DEFAULT_NAMESPACE) != DEFAULT_NAMESPACE:
        raise _needs_migration("the namespace setting")
    if isinstance(graph := arguments.get("graph"), str) and _has_for_each(graph):
        raise _needs_migration("for_each")  # An older worker would take it for a map.


def _needs_migration(feature: str) -> SchemaError:
    return SchemaError(f"{feature} needs schema version {LAST_VERSION + 1}: run `pgdurable migrate`")


def _has_for_each(envelope: str) -> bool:
    return "gather" in envelope and any(
        (isinstance(place.config, configs.Map) and not place.config.gather)
        or (isinstance(place.config, configs.Child) and _has_for_each(place.config.graph))
        for place in Plan(envelope).places
    )


def without_namespace(sql: str) -> str:
    """A client's query, for a schema in which every run has the default namespace."""
    sql = re.sub(r"(, )?p_namespace => \{namespace\}", "", sql)
    return re.sub(r"\w+\.namespace\b", f"'{DEFAULT_NAMESPACE}'::text", sql)


def nodes_beaten_by(place: Place) -> str | None:
    """These versions stop a race's losers by a range of nodes, which the winner's due row must name."""
    race = None
    while (above := place.parent) and (above.kind, place.slot) in _ENDS_WITH:
        place, race = above, above if above.kind == "RACE" else race
    return f"[{race.number},{race.last}]" if race else None
