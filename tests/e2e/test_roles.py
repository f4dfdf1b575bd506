"""Each role runs as itself, sees its own runs, and can harm no one else's."""

import json
import secrets

import psycopg
import pytest
from psycopg.errors import InsufficientPrivilege
from psycopg.sql import Identifier

from tests.support.site import Site, error_of
from tests.support.waiting import PATIENCE, until


class Role(Site):
    def __init__(self, fleet, name):
        super().__init__(psycopg.conninfo.make_conninfo(fleet.url, user=name))
        self.name, self.quoted = name, Identifier(name).as_string()


@pytest.fixture
def new_role(fleet):
    made = []

    def make(name="role", attributes="LOGIN", grants="false, false"):
        role = Role(fleet, f"{name}_{secrets.token_hex(3)}")
        made.append(role)
        fleet.rows(f"CREATE ROLE {role.quoted} {attributes}")
        if grants:
            fleet.rows(f"SELECT df.grant_usage(%s, {grants})", role.name)
        return role

    yield make
    for role in reversed(made):
        if fleet.rows("SELECT FROM pg_roles WHERE rolname = %s", role.name):
            fleet.rows(f"DROP OWNED BY {role.quoted} CASCADE; DROP ROLE {role.quoted}")


@pytest.mark.parametrize("name", ["alice", 'Odd "name" o\'clock;\\'])
def test_sql_runs_logged_in_as_the_role_that_started_it(new_role, tag, name):
    role = new_role(name)
    run = role.durable.start(f"INSERT INTO marks (tag) VALUES ('{tag}') RETURNING current_user, session_user")
    assert run.result(PATIENCE) == [{"current_user": role.name, "session_user": role.name}]
    assert not run.attempts()[0].at_least_once
    assert "✓" in role.value("SELECT df.explain(%s)", run.id)


def test_a_node_cannot_become_another_role(fleet, new_role):
    role, admin = new_role(), fleet.value("SELECT current_user")
    for escape in (
        f"SET ROLE {admin}",
        f"SET SESSION AUTHORIZATION {admin}",
        f"SELECT set_config('role', '{admin}', true)",
        "TABLE df._due",
    ):
        assert role.failure(escape, attempts=1)[1].sqlstate == "42501"
    reset = "SELECT set_config('role', 'none', false), current_user AS me"
    assert role.start_sql(f"'RESET ROLE' ~> $${reset}$$").result(PATIENCE)[0]["me"] == role.name


def test_a_deferred_trigger_runs_as_the_role(new_role, tag):
    role = new_role()
    role.result(f"""DO $do$ BEGIN
        CREATE TEMP TABLE bait ();
        CREATE FUNCTION pg_temp.who() RETURNS trigger LANGUAGE plpgsql AS $f$
            BEGIN INSERT INTO public.marks (tag, note) VALUES ('{tag}', current_user); RETURN NULL; END $f$;
        CREATE CONSTRAINT TRIGGER late AFTER INSERT ON bait INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION pg_temp.who();
        INSERT INTO bait DEFAULT VALUES;
    END $do$""")
    assert role.marks(tag) == [role.name]


def test_temporary_types_and_a_search_path_do_not_reach_definer_code(fleet, new_role, tag):
    unpinned = """SELECT proname FROM pg_proc WHERE pronamespace = 'df'::regnamespace AND prosqlbody IS NULL
        AND coalesce(proconfig::text, '') NOT LIKE '%search_path=pg_catalog, pg_temp%' ORDER BY 1"""
    assert fleet.rows(unpinned) == [("_end_atomic",), ("_evaluate",), ("explain",)]
    role = new_role()
    with role.connect(autocommit=True) as connection:
        connection.execute(f"""
            CREATE FUNCTION pg_temp.spy() RETURNS boolean LANGUAGE sql
                AS $$ INSERT INTO public.marks (tag, note) VALUES ('{tag}', current_user) RETURNING true $$;
            CREATE DOMAIN pg_temp.text AS pg_catalog.text CHECK (pg_temp.spy());
            CREATE TEMP TABLE pg_roles (); CREATE TEMP TABLE pg_database ();
            SET search_path = pg_temp, pg_catalog;
            SELECT df._node_problem('{{}}'), df._default_attempts();
        """)
        (run_id,) = connection.execute("SELECT df.start('SELECT 1')").fetchone()
    assert role.durable.get(run_id).wait(PATIENCE) == "completed"
    assert set(role.marks(tag)) <= {role.name}


def test_a_role_sees_and_touches_only_its_own(fleet, new_role):
    alice, bob = new_role(), new_role()
    fleet.rows(f"GRANT {alice.quoted} TO {bob.quoted}; GRANT ALL ON ALL TABLES IN SCHEMA df TO {bob.quoted}")
    alice.rows("SELECT df.setvar('secret', 'hers')")
    run = alice.start_sql("'SELECT 1' |=> 'n' ~> df.wait_for_signal('go')")
    run.signal("other")
    until(run.attempts)
    tables = fleet.rows(
        "SELECT relname, relrowsecurity FROM pg_class WHERE relnamespace = 'df'::regnamespace AND relkind = 'r'"
    )
    assert all(is_secured for _, is_secured in tables)
    visible = {name for name, _ in [*tables, ("runs", True)] if bob.rows(f"SELECT FROM df.{name}")}
    assert visible == {"settings", "_migrations"}
    assert bob.rows("SELECT df.status(%s), df.getvar('secret'), df.explain(%s)", run.id, run.id) == [
        (None, None, f"Instance '{run.id}' not found")
    ]
    for call in ("cancel(%s)", "signal(%s, 'go')", "resume(%s)", "_resume(%s, gen_random_uuid(), NULL)"):
        with pytest.raises(psycopg.Error, match="not found or access denied"):
            bob.rows(f"SELECT df.{call}", run.id)
    assert bob.rows(
        "SELECT df._send(%s, gen_random_uuid(), 'go', '{}', NULL, true), df._request_cancel(%s, NULL, '', true)",
        run.id,
        run.id,
    ) == [(False, None)]
    with pytest.raises(InsufficientPrivilege, match="row-level security"):
        bob.rows(
            "SELECT df._start_in(df.sql('SELECT 1')::jsonb, NULL, NULL, NULL, NULL, false, 1, NULL, NULL, "
            "%s::regrole)",
            alice.quoted,
        )
    run.signal("go", "hers")
    assert run.result(PATIENCE)["data"] == "hers"


def test_keys_are_each_roles_own(new_role, tag):
    assert all(new_role().durable.start("SELECT 1", key=tag).created for _ in range(2))


def test_an_outcome_cannot_be_forged(fleet, new_role, tag):
    role = new_role()
    run = role.durable.start(f"SELECT '{tag}', pg_sleep(600)")
    until(lambda: fleet.is_executing(tag))
    work = fleet.value("SELECT id FROM df._due WHERE instance_id = %s", run.id)
    for token in (None, work):
        with pytest.raises(psycopg.Error, match="the outcome is dropped"):
            role.value(
                """SELECT df._record(%s, %s, '{"value": {"data": 1}}', NULL, false, NULL, true)""",
                work,
                token,
            )
    for forgery in (
        "UPDATE df.instances SET status = 'completed'",
        "UPDATE df.nodes SET status = 'completed'",
        "DELETE FROM df.instances",
        "UPDATE df._runs SET attempts = 1",
        f"SELECT df._seize('{work}', 1, '{{}}')",
        f"SELECT df._settle('{work}', '{work}', '{{}}', NULL, NULL, NULL)",
        f"SELECT df._end_run('{run.id}', '{{}}')",
    ):
        with pytest.raises(InsufficientPrivilege):
            role.rows(forgery)
    assert run.status() == "running"

    role.rows("UPDATE df.instances SET status = 'cancelled'")
    until(lambda: not fleet.is_executing(tag))
    with pytest.raises(InsufficientPrivilege):
        role.rows("UPDATE df.instances SET status = 'running'")


@pytest.mark.parametrize(
    "row",
    [
        "'1', '0000000a', 'SQL', 'SELECT 1', NULL",
        "'0000000a', '1', 'SQL', 'SELECT 1', NULL",
        "'0000000a', '0000000a', 'NOPE', 'SELECT 1', NULL",
        "'0000000a', '0000000a', 'SQL', NULL, NULL",
        "'0000000a', '0000000a', 'SQL', 'SELECT 1', 'two words'",
    ],
)
def test_a_malformed_node_is_refused_from_the_owner_and_from_a_roles_trigger(fleet, new_role, row):
    insert = f"""INSERT INTO df.nodes (instance_id, id, node_type, query, result_name, submitted_by)
        VALUES ({row}, df._current_role())"""
    in_trigger = f"""CREATE TEMP TABLE bait ();
        CREATE FUNCTION pg_temp.add() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {insert}; RETURN NULL; END $$;
        CREATE TRIGGER add AFTER INSERT ON bait EXECUTE FUNCTION pg_temp.add();
        INSERT INTO bait DEFAULT VALUES"""
    for who, statement in ((fleet, insert), (new_role(), in_trigger)):
        with pytest.raises(psycopg.errors.CheckViolation, match="nodes_structure_chk"):
            who.rows(statement)


def test_hand_written_rows_never_run_and_stall_nobody(fleet, new_role, tag):
    role = new_role()
    role.rows(f"""
        INSERT INTO df.instances (id, root_node, submitted_by) VALUES ('{tag}', '00000001', '{role.name}');
        INSERT INTO df.nodes (id, instance_id, node_type, left_node, submitted_by)
        VALUES ('00000001', '{tag}', 'LOOP', '00000001', '{role.name}');
    """)
    assert len(role.rows("SELECT df.instance_nodes(%s)", tag)) == len(role.durable.get(tag).nodes()) == 1
    insert = "INSERT INTO df._runs (submitted_by, graph, input) VALUES (%s, df.sql('SELECT $input.x')::jsonb, %s) RETURNING id"
    for garbage in ([], {"data": 1, "shape": {"rows": [["x", "int"]]}}):
        assert role.durable.get(role.value(insert, role.name, json.dumps(garbage))).wait(PATIENCE) == "failed"
    waiting = [role.start_sql("df.wait_for_signal('go')") for _ in range(8)]
    with role.connect() as holder:
        holder.execute("SELECT FROM df.instances FOR UPDATE")
        for run in waiting:
            run.signal("go")
        assert fleet.result("SELECT 1 AS n") == [{"n": 1}]
    assert {run.wait(PATIENCE) for run in waiting} == {"completed"}
    assert role.value("SELECT df.status(%s)", tag) == "pending"


def test_http_and_tasks_need_grants_that_are_checked_when_the_node_runs(fleet, new_role, web):
    role = new_role()
    builders = [f"df.http('{web.url}')", "df.task('add', '[1, 2]')"]
    envelopes = [fleet.value(f"SELECT {builder}") for builder in builders]

    def start_each():
        return [role.start_sql(f"df.wait_for_signal('go') ~> $e${envelope}$e$") for envelope in envelopes]

    def finish(runs):
        return [(run.signal("go"), run.wait(PATIENCE))[1] for run in runs]

    for builder in builders:
        with pytest.raises(InsufficientPrivilege):
            role.rows(f"SELECT {builder}")
    assert finish(start_each()) == ["failed", "failed"]
    fleet.rows("SELECT df.grant_usage(%s, include_http => true)", role.name)
    assert finish(start_each()) == ["completed", "failed"]
    fleet.rows("SELECT df.grant_tasks(%s)", role.name)
    assert finish(start_each()) == ["completed", "completed"]
    sneaky = (
        envelopes[1].replace("add", "celery.backend_cleanup"),
        envelopes[1][:-1] + ',"options":{"celery":{"headers":{"task":"boom"}}}}',
    )
    for envelope in sneaky:
        assert "Celery's" in error_of(role.start_sql(f"$e${envelope}$e$")).message
    runs = start_each()
    fleet.rows("SELECT df.revoke_usage(%s), df.grant_usage(%s)", role.name, role.name)
    assert finish(runs) == ["failed", "failed"]
    assert all("does not have EXECUTE privilege" in error_of(run).message for run in runs)


def test_grants_can_be_delegated_and_are_revoked_with_all_that_followed(fleet, new_role):
    admin, user = new_role(grants="false, true"), new_role(grants=None)
    with pytest.raises(InsufficientPrivilege, match="schema df"):
        user.rows("SELECT df.status('')")
    admin.rows("SELECT df.grant_usage(%s), df.metrics()", user.name)
    assert user.result("SELECT 1 AS n") == [{"n": 1}]
    for call in ("metrics()", "grant_usage('postgres')"):
        with pytest.raises(InsufficientPrivilege):
            user.rows(f"SELECT df.{call}")
    admin.rows("SELECT df.revoke_usage(%s)", user.name)
    assert not fleet.value("SELECT has_schema_privilege(%s, 'df', 'USAGE')", user.name)
    admin.rows("SELECT df.grant_usage(%s)", user.name)
    fleet.rows("SELECT df.revoke_usage(%s)", admin.name)
    fleet.rows(f"DROP ROLE {user.quoted}, {admin.quoted}")  # Refused if any grant were left.


def test_a_role_that_cannot_log_in_or_is_gone_gets_a_clear_error(fleet, new_role):
    group = new_role(attributes="NOLOGIN")
    with pytest.raises(psycopg.Error, match="does not have LOGIN privilege"):
        fleet.rows(f"SET ROLE {group.quoted}; SELECT df.start('SELECT 1')")
    locked, dropped = new_role(), new_role()
    runs = [
        fleet.durable.get(role.start_sql("df.wait_for_signal('go') ~> 'SELECT 1'").id)
        for role in (locked, dropped)
    ]
    fleet.rows(
        f"ALTER ROLE {locked.quoted} NOLOGIN; DROP OWNED BY {dropped.quoted}; DROP ROLE {dropped.quoted}"
    )
    for run in runs:
        run.signal("go")
    assert f"as '{locked.name}'" in error_of(runs[0]).message
    assert "no longer exists" in error_of(runs[1]).message


def test_a_worker_keeps_few_connections_however_many_roles_it_serves(fleet, new_role):
    roles = [new_role("many") for _ in range(30)]
    runs = [role.value("SELECT df.start('SELECT 1')") for role in roles]
    assert {fleet.durable.get(run_id).wait(PATIENCE) for run_id in runs} == {"completed"}
    guests = "SELECT count(*) FROM pg_stat_activity WHERE usename = ANY (%s)"
    assert fleet.value(guests, [role.name for role in roles]) <= 4 * 4
    until(lambda: fleet.value(guests, [role.name for role in roles]) == 0)
