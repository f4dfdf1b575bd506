"""A chat agent that streams its answers, can be stopped, and must be allowed to refund. Its model is a script."""

import time
from datetime import timedelta

from celery import Celery

from pgdurable_celery import Durable, current_step, steps

app = Celery("agent")
durable = Durable(app)

STORY = " ".join(f"On day {day} the teapot travelled a little further." for day in range(1, 9))


def script(history):
    """A stand-in for a language model."""
    role, text = history[-1]
    if role == "tool":
        return {"say": f"I have an answer: {text}."}
    if "refund" in text.lower():
        return {"say": "I am sorry to hear that. Let me ask for a refund.", "refund": 1042}
    return {"say": STORY if "story" in text.lower() else f"That is message {len(history)} of our chat."}


@app.task
def think(history):
    turn, step = script(history), current_step()
    for word in turn["say"].split():
        if step.is_cancelled:
            break
        step.emit(f"{word} ")
        time.sleep(0.06)
    return turn


@app.task
def refund(order):
    return f"order {order} is refunded"


@steps.inline
def stop_button():
    steps.wait_for_signal("stop")


@durable.function
def chat() -> int:
    history = []
    while not (message := steps.wait_for_signal("message", timeout=timedelta(days=30))).timed_out:
        steps.emit({"user": message.data})
        history.append(("user", message.data))
        while turn := steps.race(think(history), stop_button()):
            history.append(("agent", turn["say"]))
            if "refund" not in turn:
                break
            steps.emit({"question": f"Refund order {turn['refund']}?", "id": len(history)})
            approval = steps.wait_for_signal("approval", match=len(history))
            outcome = refund(turn["refund"]) if approval.data else "the refund was not allowed"
            steps.reply(approval, outcome)
            steps.emit({"decided": outcome, "id": len(history)})
            history.append(("tool", outcome))
        steps.emit({"done": True})
    return len(history)
