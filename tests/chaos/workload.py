"""Random graphs, in which each piece of work has an effect in the database under a key of its own."""

from celery import chord, signature

from pgdurable_celery import (
    Limit,
    child,
    from_canvas,
    http,
    join,
    map_,
    race,
    ref,
    seq,
    sql,
    task,
    wait_for_schedule,
)
from pgdurable_celery.graph.builders import _node
from tests.support import random_graphs

SCHEMA = """
CREATE TABLE effects (key text);
CREATE TABLE loans (story int);
CREATE TABLE deeds (story int, deed text, PRIMARY KEY (story, deed));
"""
#: For the connections of the suite and of its app. The product's own have its defaults.
#: Through the proxy, the keepalives of the server cannot end a transaction that is cut off. A timeout stands in for them.
IMPATIENT = (
    "?tcp_user_timeout=1000&keepalives_idle=1&keepalives_interval=1&connect_timeout=2"
    "&options=-c%20idle_in_transaction_session_timeout%3D45s"
)
AT_ONCE, IN_A_SECOND, RUNS_AT_ONCE = 2, 25, 6
WORK_LIMITS = Limit("work", concurrency=AT_ONCE), Limit("starts", rate=IN_A_SECOND)
RUN_LIMIT = Limit("runs", concurrency=RUNS_AT_ONCE)
TOKENS = Limit("tokens", concurrency=8)
KEY = task("chaos.key")
EVERY_SECOND = wait_for_schedule("* * * * * *")
WIDER_THAN_THE_FLEET = map_(range(12), KEY >> race("SELECT 1", KEY))


def effect(key):
    return sql(f"INSERT INTO effects SELECT {key} FROM pg_sleep(0.01)")


def _work(name, seen, **options):
    return task(name, ref("_key"), *seen, **options)


def plain(*seen):
    return seq(KEY.named("_key"), effect("$_key"), _work("chaos.work", seen))


def limited(*seen):
    work = _work("chaos.work", seen, is_limited=True).limit(*WORK_LIMITS)
    return seq(KEY.named("_key"), effect("$_key"), work)


def atomic(*seen):
    return seq(task("chaos.write").atomic().named("_key"), _work("chaos.awaited", seen))


def ordered(*seen):
    return join(effect("$_key").after("_key"), KEY.named("_key")) >> _work("chaos.work", seen)


def returned(*seen):
    return task("chaos.plan", *seen)


def by_name(*seen):
    return child("by_name", list(seen))


def canvas(*seen):
    return from_canvas(chord([signature("add", [1, 2], immutable=True)] * 2, signature("echo"))) >> plain(
        *seen
    )


#: Ways to do a piece of work, with their weights.
WAYS = {plain: 4, limited: 2, atomic: 6, ordered: 1, returned: 2, by_name: 1, canvas: 0.3}


def random_workflow(rng, web_url, ways):
    """A graph and the ways it may end."""
    upload = _node("HTTP_MULTIPART", url=web_url, parts=[{"name": "file", "data_b64": "AA=="}])
    extras = [[], [http(web_url)], [upload], [EVERY_SECOND], [WIDER_THAN_THE_FLEET]]

    def make_work(*seen):
        return seq(*rng.choices(extras, [86, 8, 3, 2, 1])[0], pick(rng, ways)(*seen))

    tree, ends = random_graphs.random_case(rng, pick(rng, {0: 10, 1: 7, 2: 2, 3: 1}))
    return random_graphs.to_graph(tree, make_work, lambda _: KEY, pause=0.05), ends


def pick(rng, weights):
    return rng.choices(list(weights), weights.values())[0]
