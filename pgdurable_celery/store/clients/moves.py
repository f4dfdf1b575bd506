"""The client's side of an upgrade or a fork. It tries the move in memory, to say at once what a worker will find."""

from __future__ import annotations

from msgspec import Struct

from pgdurable_celery.engine.state import Binding, Execution, Key
from pgdurable_celery.engine.upgrades.moves import Move
from pgdurable_celery.engine.upgrades.past import Past, name_of
from pgdurable_celery.errors import Refused
from pgdurable_celery.graph.plan import MAX_NODES, Place, Plan
from pgdurable_celery.graph.values import Input
from pgdurable_celery.store.clients.queries import Query, Status
from pgdurable_celery.store.workers.coordination import plan_of
from pgdurable_celery.store.workers.returned import ReturnedRow


class Whole(Struct):
    """All that a move reads of a run."""

    id: str
    status: Status
    workflow: str | None
    graph: str
    #: The graph that it has been asked to move to.
    next_graph: str | None
    is_on_target: bool
    is_cancelled: bool
    resumes: int
    is_resuming: bool
    is_undone: bool
    has_unfolded: bool
    executions: list[Execution]
    bindings: list[Binding]
    returned: list[ReturnedRow]
    busy: list[Key]

    def try_upgrade(self, envelope: str) -> dict[str, bool]:
        """The steps that are new, each with whether the run is past it. Raises `Refused`."""
        if self.status in {"completed", "cancelled"} or self.is_cancelled:
            raise Refused(
                f"the run is {'being cancelled' if self.status == 'running' else self.status}; it can be forked"
            )
        if self.is_undone:
            raise Refused("the run's steps have been undone, or are being undone")
        move = self._try(envelope, reopens=self.status == "failed" or self.is_resuming)
        behind = {place for left in move.behind for place in left.subtree()}
        return {
            name_of(place): place in behind
            for place in move.plan.places
            if not (place.children or place in move.match.old_of or place.config.source == "")
        }

    def try_fork(self, envelope: str | None, cut: str | None) -> None:
        if cut is None and self.status == "completed":
            raise Refused("the run has completed, so name the step from which the fork is to go on")
        self._try(envelope or self.next_graph or self.graph, reopens=True, cut=cut)

    def _try(self, envelope: str, *, reopens: bool, cut: str | None = None) -> Move:
        plan, places = plan_of(self.graph), dict[int, Place]()

        def place(node: int) -> Place:
            return plan[node] if node <= MAX_NODES else places[node]

        for row in self.returned:
            places.update({each.number: each for each in row.plan(place).places})

        def returned(node: int) -> Plan | None:
            return places[node].plan

        busy = set(self.busy)
        past = Past(
            plan, self.executions, self.bindings, self.resumes, reopens, busy, returned, cut, self.is_undone
        )
        return Move(past, plan_of(envelope), self.id, self.resumes)


def wholes(ids: list[str], envelope: str | None) -> Query[list[Whole]]:
    sql = """SELECT to_json(ARRAY(
        SELECT df._read_whole(r.id, r.handle, target)
        FROM json_array_elements_text({ids}::json) wanted, CAST({target} AS jsonb) target,
            LATERAL (SELECT id, handle FROM df._runs WHERE id = wanted) r))"""
    return Query(sql, list[Whole], ids=ids, target=envelope)


def definition(name: str) -> Query[str]:
    return Query("SELECT graph::text FROM df._workflow({namespace}, {name})", str, name=name)


def upgrade(ids: list[str], envelope: str, workflow: str | None) -> Query[list[str]]:
    sql = """SELECT to_json(ARRAY(
        SELECT df._ask_upgrade(ARRAY(SELECT json_array_elements_text({ids}::json)), {target}::jsonb, {workflow})))"""
    return Query(sql, list[str], ids=ids, target=envelope, workflow=workflow)


def unsettled(ids: list[str]) -> Query[tuple[list[str], bool, dict[str, str]]]:
    """Which of these runs have yet to move, whether a worker is about to move any, and the refusals so far."""
    sql = """SELECT json_build_array(
        coalesce(json_agg(id) FILTER (WHERE r.upgrade IS NOT NULL), json_build_array()),
        coalesce(bool_or(r.upgrade IS NOT NULL AND r.ended_at IS NULL), false) AND df._has_workers({namespace})
            AND pg_current_xact_id_if_assigned() IS NULL,
        coalesce(json_object_agg(id, upgrade_refusal) FILTER (WHERE upgrade_refusal IS NOT NULL), json_build_object()))
    FROM df._runs r WHERE id = ANY (ARRAY(SELECT json_array_elements_text({ids}::json)))"""
    return Query(sql, tuple[list[str], bool, dict[str, str]], ids=ids)


def fork(
    run_id: str,
    *,
    cut: str | None,
    input: Input | None,
    graph: str | None,
    name: str | None,
    key: str | None,
    settings: object,
) -> Query[tuple[str, bool]]:
    sql = """SELECT json_build_array(id, created)
    FROM df._fork({id}, {cut}, {input}::json, {to}::jsonb, {name}, {key}, {settings}::jsonb)"""
    return Query(
        sql,
        tuple[str, bool],
        id=run_id,
        cut=cut,
        input=input,
        to=graph,
        name=name,
        key=key,
        settings=settings,
    )
