"""The promises, as questions put to the data."""

import json
from collections import Counter, defaultdict

from tests.chaos import workload
from tests.chaos.cast import LIVE
from tests.chaos.stories import end_of
from tests.support.site import rows_about
from tests.support.spans import most_at_once, shortest_window

RECORDED = """
SELECT task_id::text, extract(epoch FROM min(ended_at)) FROM df._attempts
WHERE error IS NULL OR error ->> 'type' NOT IN ('WorkerLost', 'Abandoned', 'GivenBack') GROUP BY 1"""
UNFINISHED_NODES = """
SELECT i.id, n.node_id FROM df.instances i, df.instance_nodes(i.id) n
WHERE i.status NOT IN ('pending', 'running') AND n.inferred_status IN ('pending', 'running')"""
# The graphs fail by `fail()`, by a task's "no luck", by a timeout, and by the division that waits for a resume.
STRANGE_FAILURES = """
SELECT id, error ->> 'type', error ->> 'message' FROM df.runs
WHERE undo_failed OR status = 'failed' AND error ->> 'type' NOT IN ('Failed', 'ValueError', 'Timeout', 'DivisionByZero')"""
LEFT_PAUSED = "SELECT r.id FROM df.runs r JOIN df.runs p ON p.id = r.parent_id WHERE r.paused AND p.ended_at IS NOT NULL"


def violations(site, record, journal):
    """The cases that break each promise."""
    notes = [defaultdict(bool, json.loads(line)) for line in journal.read_text().splitlines()]
    starts = [note for note in notes if not note["began"]]
    effects = dict(site.rows("SELECT key, count(*) FROM effects GROUP BY 1"))
    recorded = dict(site.rows(RECORDED))
    live = {run_id for (run_id,) in site.rows(LIVE)}
    return {
        "every committed start ended": sorted(live),
        "each ended with a right result": [
            (run.id, run.refresh().error or end_of(run), ends)
            for run, ends in record.expected.items()
            if run.id not in live and end_of(run) not in ends
        ],
        "no start that rolled back exists": site.durable.list(label="rolled back"),
        "no SQL or atomic effect exists twice": [key for key, count in effects.items() if count > 1],
        "no SQL or atomic effect is missing": [
            note for note in starts if note["effect"] and note["effect"] not in effects
        ],
        "no task started after its outcome was recorded": [
            note for note in starts if note["at"] > recorded.get(note["task"], float("inf"))
        ],
        "no task started in a pause": [
            note for note in starts if note["at"] < record.paused_until.get(note["run"], 0)
        ],
        "no node of an ended run is running or pending": site.rows(UNFINISHED_NODES),
        "every cancelled run was undone": site.rows("SELECT story FROM loans"),
        "every stream says what it should": [
            (run.id, said) for run, words in record.streams.items() if (said := _said(run)) != words
        ],
        "every ask got its own answer": [pair for pair in record.answers if pair[0] != pair[1]],
        "every hook was sent": sorted(record.hooked - {note["heard_of"] for note in starts}),
        "no erased run has left a row": rows_about(site, list(record.erased)),
        "no run failed for a reason that its graph does not give": site.rows(STRANGE_FAILURES),
        "nothing is paused under an ended run": site.rows(LEFT_PAUSED),
        "no limit stood idle while work waited for it": sorted(record.kept_waiting),
        "the schedule ticked": [] if any(key.startswith("tick") for key in effects) else ["never"],
        "no limit was exceeded": _exceeded(notes, recorded, record.limited),
        "no permit is still held": [each for each in site.durable.limits() if each.in_use or each.waiting],
    }


def _said(run):
    events = list(run.stream(follow=False))
    superseded = {event.attempt for event in events if event.superseded}
    return [event.data for event in events if event.attempt not in superseded]


def _exceeded(notes, recorded, limited_runs):
    """By the tasks' own times. A lost worker's places go to others, so only what ran once and was recorded counts."""
    counts = Counter(note["task"] for note in notes)
    whole = [
        note for note in notes if note["began"] and counts[note["task"]] == 2 and note["task"] in recorded
    ]
    work, by_run = [(note["began"], note["at"]) for note in whole if note["is_limited"]], defaultdict(list)
    for note in whole:
        if note["run"] in limited_runs:
            by_run[note["run"]] += [note["began"], note["at"]]
    runs = [(min(times), max(times)) for times in by_run.values()]
    is_kept = {
        "work at once": 0 < most_at_once(work) <= workload.AT_ONCE,
        "runs at once": 0 < most_at_once(runs) <= workload.RUNS_AT_ONCE,
        "starts in a second": shortest_window(work, workload.IN_A_SECOND) >= 1,
    }
    return [name for name in is_kept if not is_kept[name]]
