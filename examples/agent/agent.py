"""An agent that decides each step as it goes, and must be allowed to refund. Its model is a script."""

from celery import Celery

from pgdurable_celery import Durable, fail, if_, ref, task, wait_for_signal

app = Celery("agent")
durable = Durable(app)

SCRIPT = [
    {"tool": "look_up", "arguments": {"order": 1042}},
    {"tool": "refund", "arguments": {"order": 1042}},
]


def model(history):
    """A stand-in for a language model."""
    return SCRIPT[len(history) - 1] if len(history) <= len(SCRIPT) else {"answer": "; ".join(history[1:])}


@app.task
def look_up(order):
    return f"order {order} came broken"


@app.task
def refund(order):
    return f"order {order} is refunded"


@app.task
def remember(said, history):
    return [*history, said]


@app.task
def think(history):
    turn = model(history)
    if "answer" in turn:
        return turn["answer"]
    use = task({"look_up": look_up, "refund": refund}[turn["tool"]], **turn["arguments"])
    if turn["tool"] == "refund":
        approval = wait_for_signal("approval", match=turn["arguments"]["order"]).named("approval")
        use = approval >> if_(ref("approval.data.ok"), use, fail("the refund was not allowed"))
    return use >> remember.s(history) >> think.s()


agent = durable.workflow("agent", task(think, [ref("input.question")]))
