"""Carrying what a failed run has done into its next generation."""

from __future__ import annotations

from msgspec.structs import replace

from pgdurable_celery.engine import lineage
from pgdurable_celery.engine.lineage import Generation
from pgdurable_celery.engine.workspace import Workspace


def carry_over(workspace: Workspace) -> None:
    """The run is then entered again from its root, and passes over what had completed."""
    executions = workspace.executions_of(None)
    if not executions:
        return
    # More than 1 if the last resume failed before its advance. A loop at the root counts its iterations here too.
    shift = max(1 + workspace.run.resumes - executions[0].generation[0], 1)

    def carried(generation: Generation) -> Generation:
        return generation and (generation[0] + shift, *generation[1:])

    for each in executions:
        generation = carried(each.generation)
        stamp = lineage.stamp(workspace.run.facts.id, workspace.place(each.node), generation)
        # Not terminal any more, or the fence would refuse to let it run again.
        status = each.status if each.status == "completed" else "pending"
        workspace.write(replace(each, generation=generation, stamp=stamp, status=status))
    for binding in workspace.state.all_bindings():
        if binding.generation:
            workspace.write_binding(replace(binding, generation=carried(binding.generation)))
