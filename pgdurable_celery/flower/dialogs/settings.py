"""The dialogs of schedules and of limits."""

from __future__ import annotations

from pgdurable_celery.client.origins import origin_of
from pgdurable_celery.errors import BadValue, DurableError
from pgdurable_celery.flower import texts
from pgdurable_celery.flower.dialogs.base import Dialog, Done, Field, Proposal, dialog_key
from pgdurable_celery.store.clients import limits, schedules
from pgdurable_celery.store.clients.queries import LIVE

_NO_SCHEDULE = "There is no such schedule any more."


class OfSchedule(Dialog):
    SHOWN = str

    def propose(self, *path: str) -> Proposal:
        (action,), key = path, self.exact_argument("of", str) or ""
        if not (found := self.gateway.ask(schedules.search("", 1, key=key)).schedules):
            raise DurableError(_NO_SCHEDULE)
        (schedule,), is_possible = found, True
        effect = {
            "run": f"One run of {schedule.workflow} will start now.",
            "pause": "Its ticks will start nothing until it is resumed. Its runs go on.",
            "resume": "It will start runs again from its next tick. Those that it has missed are not made up.",
            "delete": "It will be deleted for good. Its runs go on.",
        }[action]
        if action == "run" and schedule.overlap != "allow" and schedule.last_status in LIVE:
            is_possible = False
            effect = f"Its runs must not overlap, and the run {schedule.last_run} has not ended. Wait for that, or cancel it."
        if action == "delete" and schedule.is_in_code:
            is_possible, effect = False, "It is in the code. Take it out there, or pause it."
        return Proposal(
            "Run this schedule now" if action == "run" else f"{action.title()} this schedule",
            f"{texts.quoted(key)}: {schedule.workflow} at {schedule.cron}",
            effect,
            key if is_possible else None,
            is_destructive=action == "delete",
        )

    def confirm(self, shown: str, *path: str) -> Done:
        (action,), caller = path, origin_of(self.gateway)
        if action == "run":
            run_id = self.gateway.ask(schedules.run_now(shown, caller, dialog_key(self)))
            return Done(f"Started the run {run_id}.", self.reverse_url("workflow", run_id))
        if not self.gateway.ask(schedules.change(shown, action, caller)):
            raise DurableError(_NO_SCHEDULE)
        return Done(f"{action.title()}d the schedule {texts.quoted(shown)}.")


class OfLimit(Dialog):
    SHOWN = tuple[str, str | None]

    def propose(self, *path: str) -> Proposal:
        name, key = shown = self.exact_argument("of", self.SHOWN) or ("", None)
        found = self.gateway.ask(limits.search("", 1, shown)).limits
        if [(each.name, each.key) for each in found] != [shown]:
            raise DurableError("That limit or key is no longer in use.")
        (limit,), subject = found, _subject(name, key)
        notes = ["A key that has an override of its own keeps it."] * (key is None)
        if path == ("reset",):
            source = "the override for every key" if key is not None and str(limit.for_all) else "the code"
            effect = (
                f"It will follow {source}: {limit.without_own}."
                if str(limit.without_own)
                else "It will follow the code."
            )
            return Proposal("Reset this limit", subject, effect, shown, notes)
        now = str(limit.own.over(limit.without_own)) or "unused"
        effect = f"It is now {now}. What you give wins over the code until it is reset."
        fields = [
            Field("concurrency", "Concurrency", placeholder="As it is"),
            Field("rate", "Rate, such as 10/s", placeholder="As it is"),
        ]
        return Proposal(
            "Change this limit",
            subject,
            effect,
            shown,
            [*notes, "Zero holds everything back."],
            fields=fields,
        )

    def confirm(self, shown: tuple[str, str | None], *path: str) -> Done:
        name, key = shown
        if path == ("reset",):
            if not self.durable.reset_limit(name, key=key):
                raise DurableError("It has been reset already.")
            return Done(f"Reset {_subject(name, key)}.")
        concurrency, rate = self.argument("concurrency"), self.argument("rate")
        if concurrency and not concurrency.isdecimal():
            raise BadValue("concurrency must be a whole number from 0 up")
        self.durable.set_limit(name, int(concurrency) if concurrency else None, rate, key=key)
        return Done(f"Changed {_subject(name, key)}.")


def _subject(name: str, key: str | None) -> str:
    return f"{texts.quoted(name)}, for {'every key' if key is None else f'the key {texts.quoted(key)}'}"
