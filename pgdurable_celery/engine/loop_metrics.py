"""A loop's rolling summary of its iterations."""

from __future__ import annotations

from msgspec import Struct

#: How many iterations a loop keeps outcomes and large results for, and how many it keeps attempts for.
RECENT, HISTORY = 5, 100


class IterationOutcome(Struct, frozen=True):
    iteration: int
    succeeded: bool
    error: str | None = None


class LoopMetrics(Struct, frozen=True):
    total_iterations: int = 0
    total_successes: int = 0
    total_failures: int = 0
    consecutive_failures: int = 0
    recent_outcomes: tuple[IterationOutcome, ...] = ()

    def after(self, error: str | None) -> LoopMetrics:
        """The metrics after one more iteration, which failed if there is an error."""
        failed = error is not None
        if error and len(error) > 200:
            error = f"{error[:200]}..."
        outcome = IterationOutcome(self.total_iterations + 1, not failed, error)
        return LoopMetrics(
            total_iterations=outcome.iteration,
            total_successes=self.total_successes + (not failed),
            total_failures=self.total_failures + failed,
            consecutive_failures=self.consecutive_failures + 1 if failed else 0,
            recent_outcomes=(*self.recent_outcomes, outcome)[-RECENT:],
        )

    def __str__(self) -> str:
        recent = ", ".join("ok" if outcome.succeeded else "FAIL" for outcome in self.recent_outcomes)
        return (
            f"{self.total_iterations} iterations, {self.total_successes} successes, "
            f"{self.total_failures} failures (consecutive: {self.consecutive_failures}). Recent: [{recent}]"
        )
