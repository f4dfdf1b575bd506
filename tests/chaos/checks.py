"""The promises, as questions put to the data."""

import json
from collections import Counter, defaultdict

from pgdurable_celery import RunFailed
from tests.chaos import workload
from tests.support.spans import most_at_once, shortest_window


def end_of(run):
    try:
        return "completed", run.result(0)
    except RunFailed:
        return "failed", None


def violations(site, expected, journal):
    """The cases that break each promise. `expected` has the ways that each run may end."""
    notes = [json.loads(line) for line in journal.read_text().splitlines()]
    effects = dict(site.rows("SELECT key, count(*) FROM effects GROUP BY 1"))
    recorded = dict(
        site.rows("""
            SELECT task_id::text, extract(epoch FROM min(ended_at)) FROM df._attempts
            WHERE error IS NULL OR error ->> 'type' NOT IN ('WorkerLost', 'Abandoned', 'GivenBack') GROUP BY 1""")
    )
    live = {
        run_id
        for (run_id,) in site.rows("SELECT id FROM df.instances WHERE status IN ('pending', 'running')")
    }
    # The places of a worker that is lost are given to others, so only what ran once and was recorded counts.
    counts = Counter(note["task"] for note in notes)
    whole = [
        note for note in notes if note["began"] and counts[note["task"]] == 2 and note["task"] in recorded
    ]
    spans, by_run = [(note["began"], note["at"]) for note in whole], defaultdict(list)
    limited = {run_id for (run_id,) in site.rows("SELECT id FROM df.instances WHERE label = 'limited'")}
    for note in whole:
        by_run[note["run"]] += [note["began"], note["at"]] * (note["run"] in limited)
    runs = [(min(times), max(times)) for times in by_run.values() if times]
    limits = {
        "work at once": 0 < most_at_once(spans) <= workload.AT_ONCE,
        "runs at once": 0 < most_at_once(runs) <= workload.RUNS_AT_ONCE,
        "starts in a second": shortest_window(spans, workload.IN_A_SECOND) >= 1,
    }
    return {
        "no limit was exceeded": [name for name, is_kept in limits.items() if not is_kept],
        "no place is still held": [each for each in site.durable.limits() if each.in_use or each.waiting],
        "every committed start ended": sorted(live),
        "each ended with a right result": [
            run.id for run, ends in expected.items() if run.id not in live and end_of(run) not in ends
        ],
        "no start that rolled back exists": site.rows(
            "SELECT id FROM df.instances WHERE label = 'rolled back'"
        ),
        "no SQL effect exists twice": [key for key, count in effects.items() if count > 1],
        "no SQL effect is missing": [
            note for note in notes if note["effect"] and note["effect"] not in effects
        ],
        "no task started after its outcome was recorded": [
            note
            for note in notes
            if not note["began"] and note["at"] > recorded.get(note["task"], float("inf"))
        ],
        "no node of an ended run is running or pending": site.rows("""
            SELECT i.id, n.node_id FROM df.instances i, df.instance_nodes(i.id) n
            WHERE i.status NOT IN ('pending', 'running') AND n.inferred_status IN ('pending', 'running')"""),
    }
