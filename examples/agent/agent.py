"""An agent that decides each step as it goes, and must be allowed to refund. Its model is a script."""

from celery import Celery

from pgdurable_celery import Durable, steps

app = Celery("agent")
durable = Durable(app)

SCRIPT = [
    {"tool": "look_up", "arguments": {"order": 1042}},
    {"tool": "refund", "arguments": {"order": 1042}},
]


@app.task
def think(history):
    """A stand-in for a language model."""
    return SCRIPT[len(history) - 1] if len(history) <= len(SCRIPT) else {"answer": "; ".join(history[1:])}


@app.task
def look_up(order):
    return f"order {order} came broken"


@app.task
def refund(order):
    return f"order {order} is refunded"


@durable.function
def agent(question: str) -> str:
    history = [question]
    while "answer" not in (turn := think(history)):
        order = turn["arguments"]["order"]
        if turn["tool"] == "look_up":
            history.append(look_up(order))
        elif steps.wait_for_signal("approval", match=order).data["ok"]:
            history.append(refund(order))
        else:
            raise PermissionError("the refund was not allowed")
    return turn["answer"]
