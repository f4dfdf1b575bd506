"""from_canvas on every broker and backend. tests/parity holds it against Celery itself."""

from celery import chain, group, signature

from pgdurable_celery import from_canvas
from tests.support import tasks
from tests.support.waiting import until


def test_nested_groups_flatten_and_a_chain_unrolls_a_group_of_one(fleet):
    one, two, three = (signature("echo", [number], app=fleet.app) for number in (1, 2, 3))
    assert fleet.result(from_canvas(group(group(one, two), three))) == [1, 2, 3]
    assert fleet.result(from_canvas(chain(group([one])))) == 1


def test_partial_arguments_chunks_and_maps(fleet):
    add, echo = (signature(name, app=fleet.app) for name in ("add", "echo"))
    assert fleet.result(from_canvas(add.clone((1, 2)) | group(add.clone((10,)), add.clone((20,))))) == [
        13,
        23,
    ]
    assert fleet.result(from_canvas(tasks.add.chunks([(1, 1), (2, 2), (3, 3)], 2))) == [[2, 4], [6]]
    assert fleet.result(from_canvas(tasks.add.starmap([(1, 2), (3, 4)]) | echo)) == [3, 7]


def test_link_and_link_error(fleet, tag):
    def named(name, *args, **options):
        return signature(name, args, app=fleet.app, **options)

    linked = named("add", 1, 2).set(link=named("mark", tag, "linked", immutable=True))
    assert (fleet.result(from_canvas(linked)), fleet.marks(tag)) == (3, ["linked"])

    failing = chain(named("add", 1, 2), named("boom"), named("mark", tag, "never", immutable=True))
    run, error = fleet.failure(from_canvas(failing.on_error(named("detailed_errback", f"error {tag}"))))
    failed = next(attempt for attempt in run.attempts() if attempt.error)
    assert (error.type, error.attempts, fleet.marks(tag)) == ("ValueError", 1, ["linked"])
    until(lambda: fleet.marks(f"error {tag}") == [f"{failed.task_id} ValueError('boom') True"])
