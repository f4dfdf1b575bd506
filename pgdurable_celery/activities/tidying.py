"""Leaving a connection as a SQL node found it, whatever its statement has done to the session.

A connection of our own is simply reset. One of a pooler's has other clients, and may have settings from the pooler's
`connect_query`, which a reset would wipe. So there the settings are read first, and put back afterwards.
"""

from __future__ import annotations

import json
import re
from typing import NamedTuple

from psycopg import sql

from pgdurable_celery.store.database.connections import Session, Statements


class Tidying(NamedTuple):
    #: Undoes the statement's role and settings, before the engine's functions run in its transaction.
    restore: Statements
    #: For after the transaction. With `restore`, it is DISCARD ALL less the cached plans of the engine's functions.
    clean: Statements


_UNLOCK = ("UNLISTEN *", "DISCARD SEQUENCES", "SELECT pg_catalog.pg_advisory_unlock_all()")
RESET = Tidying(
    ("SET SESSION AUTHORIZATION DEFAULT", "RESET ROLE", "RESET ALL"),
    (*_UNLOCK, "DEALLOCATE ALL", "DISCARD TEMP"),
)

# PostgreSQL lists no custom setting, so only those are known that we set, or that the statement names.
_OURS = ("df.in_workflow", "df.woke", "pg_durable.namespace", "pg_durable.tenant")
_CUSTOM = re.compile(
    r"""(?:set\s+(?:session\s+|local\s+)?|set_config\s*\(\s*)["']*(\w+(?:\.\w+)+)""", re.IGNORECASE
)
_CHANGED = """SELECT name, setting FROM pg_catalog.pg_settings
    WHERE source = 'session' AND name NOT IN ('transaction_isolation', 'transaction_read_only', 'transaction_deferrable')"""
_READ = f"""SELECT pg_catalog.json_build_array(
    session_user, pg_catalog.current_setting('role'),
    (SELECT pg_catalog.json_object_agg(name, setting) FROM (
        {_CHANGED}
        UNION ALL SELECT name, pg_catalog.current_setting(name, true) FROM pg_catalog.unnest({{}}::text[]) name) found),
    EXISTS (SELECT FROM pg_catalog.pg_prepared_statements),
    CASE WHEN pg_catalog.pg_my_temp_schema() <> 0 THEN EXISTS (
        SELECT FROM pg_catalog.pg_depend
        WHERE refclassid = 'pg_catalog.pg_namespace'::regclass AND refobjid = pg_catalog.pg_my_temp_schema()) END)"""
# A null resets a setting.
_PUT_BACK = f"""SELECT pg_catalog.count(pg_catalog.set_config(name, found.setting, false))
    FROM pg_catalog.json_each_text({{}}) found(name, setting) FULL JOIN ({_CHANGED}) changed USING (name)
    WHERE found.setting IS NOT NULL OR pg_catalog.current_setting(name, true) <> '' OR changed.setting IS NOT NULL"""


def begin_as_guest(session: Session, begin: str, statement: str) -> Tidying:
    """Begin a transaction on a pooler's connection, and say how to leave that as it is now."""
    names = sql.quote([*_OURS, *_CUSTOM.findall(statement)])
    found = session.execute(begin, _READ.format(names))[1].get_value(0, 0)
    user, role, settings, has_prepared, has_temporary = json.loads(found or "")
    user = sql.quote(user)
    restore = (
        f"SELECT pg_catalog.set_config('session_authorization', {user}, false) WHERE session_user <> {user}",
        f"SELECT pg_catalog.set_config('role', {sql.quote(role)}, false)",
        _PUT_BACK.format(sql.quote(json.dumps(settings))),
    )
    return Tidying(
        restore, (*_UNLOCK, *["DEALLOCATE ALL"] * (not has_prepared), *["DISCARD TEMP"] * (not has_temporary))
    )
