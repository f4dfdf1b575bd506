import re

import psycopg
import pytest

from tests.support import states


def test_the_table_the_constraint_and_the_manual_name_the_same_states(site):
    constraint = site.value(
        "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conname = 'due_state_chk'"
    )
    named = {state for arrow in states.ALLOWED for state in arrow.split(" -> ")} - {"new"}
    assert set(re.findall(r"WHEN '([a-z ]+)'", constraint)) == states.TABLE["states"].keys() == named
    assert states.page() == states.PAGE.read_text()


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ("state = 'scheduled'", "due_state_chk"),
        ("kind = 'other'", "due_kind_chk"),
        ("token = gen_random_uuid()", "due_token_chk"),
        ("instance_id = NULL", "due_owner_chk"),
        ("kind = 'child', state = 'awaiting child'", "does not allow ready -> awaiting child"),
    ],
)
def test_a_row_cannot_leave_them(site, change, refusal):
    site.durable.start("SELECT 1")
    with pytest.raises(psycopg.Error, match=refusal):
        site.rows(f"UPDATE df._due SET {change}")
