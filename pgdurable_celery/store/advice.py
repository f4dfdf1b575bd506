"""What can go wrong with backups and restores of the schema, and the remedy for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from psycopg import sql

_UNREADABLE = """
SELECT array_agg(r.rolname::text ORDER BY r.rolname) FROM pg_catalog.pg_roles r, pg_catalog.pg_class c
WHERE c.oid = 'df._runs'::regclass AND r.rolcanlogin AND pg_has_role(r.oid, 'pg_read_all_data', 'USAGE')
  AND NOT (r.rolsuper OR r.rolbypassrls OR pg_has_role(r.oid, c.relowner, 'USAGE'))
"""
# The tables that name no role are restored, and those that do are left empty.
_HALF_RESTORED = """
SELECT EXISTS (
    SELECT FROM (
        (SELECT instance_id FROM df._executions LIMIT 1)
        UNION (SELECT instance_id FROM df._due WHERE instance_id !~ '^~' AND kind NOT IN ('wake', 'stall') LIMIT 1)) kept
    WHERE NOT EXISTS (SELECT FROM df._runs WHERE id = instance_id))
"""
_ORPHANED = """
SELECT array_agg(DISTINCT submitted_by::text) FROM df.instances
WHERE status IN ('pending', 'running')
  AND NOT EXISTS (
    SELECT FROM pg_catalog.pg_roles r, pg_catalog.pg_class c
    WHERE r.oid = submitted_by AND c.oid = 'df._runs'::regclass AND (rolcanlogin OR pg_has_role(r.oid, relowner, 'USAGE')))
"""


def on_backups(first_value: Callable[[str], Any]) -> list[str]:
    return [
        f"row-level security on df stops a pg_dump by {role}, and with --enable-row-security it would leave the "
        f"runs out. If that role makes backups, run: ALTER ROLE {sql.Identifier(role).as_string()} BYPASSRLS;"
        for role in first_value(_UNREADABLE) or ()
    ]


def on_restores(first_value: Callable[[str], Any]) -> list[str]:
    lost = (
        "the runs were lost in a restore, because the role that started them did not exist. Create that role "
        "(it needs no LOGIN), restore again, and run: SELECT df.reassign_runs('that role', 'the new one');"
    )
    return [lost] * first_value(_HALF_RESTORED) + [
        f"live runs belong to {role}, which is gone or cannot log in. To give them to another role, run: "
        f"SELECT df.reassign_runs({sql.quote(role)}, 'the new role');"
        for role in first_value(_ORPHANED) or ()
    ]
