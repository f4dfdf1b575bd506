"""Each function that `store/workers/functions.py` declares is as PostgreSQL has it."""

import inspect

from pgdurable_celery.store.workers import functions

SIGNATURE = "SELECT proargnames[1:pronargs], pronargs - pronargdefaults FROM pg_proc WHERE oid = %s::regproc"


def test_declared_arguments_have_the_names_and_the_order_of_the_real_ones(site):
    declared = {name: stub for name, stub in vars(functions).items() if hasattr(stub, "__wrapped__")}
    assert len(declared) > 40
    for name, stub in declared.items():
        ((real, required),) = site.rows(SIGNATURE, f"df._{name}")
        real = [each.removeprefix("p_") for each in real or ()]
        parameters = inspect.signature(stub).parameters
        by_position = [each.name for each in parameters.values() if each.kind is not each.KEYWORD_ONLY]
        assert by_position == real[: len(by_position)], name
        assert set(real[:required]) <= set(parameters) <= set(real), name
