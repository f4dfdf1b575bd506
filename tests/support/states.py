"""What is made from sql/states.toml: a trigger that refuses other transitions, and a part of the manual."""

import itertools
import re
import tomllib
from pathlib import Path

from psycopg import sql

ROOT = Path(__file__).parents[2]
TABLE = tomllib.loads((ROOT / "sql/states.toml").read_text())
PAGE = ROOT / "docs/architecture.md"


def pairs(arrow):
    return itertools.product(*(side.split(", ") for side in arrow.split(" -> ")))


ALLOWED = [f"{old} -> {new}" for arrow in TABLE["transitions"] | TABLE["rare"] for old, new in pairs(arrow)]
# An abandoned row is put back in the state that it had.
TRIGGER = f"""
CREATE OR REPLACE FUNCTION public.check_transition() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    v_transition text := coalesce(OLD.state, 'new') || ' -> ' || NEW.state;
BEGIN
    IF OLD.state IS DISTINCT FROM NEW.state AND (TG_OP = 'UPDATE' OR NEW.abandoned_by IS NULL)
       AND v_transition <> ALL ({sql.quote(ALLOWED)}::text[]) THEN
        RAISE 'sql/states.toml does not allow %, for a row of the kind %', v_transition, NEW.kind USING ERRCODE = 'DF999';
    END IF;
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER check_transition BEFORE INSERT OR UPDATE OF state ON df._due
    FOR EACH ROW EXECUTE FUNCTION public.check_transition();
"""


def page():
    """The architecture's page, with its part on the states written anew."""

    def name(state):
        return "[*]" if state == "new" else state.replace(" ", "_")

    arrows = [
        f"    {name(old)} --> {name(new)}" + f": {cause}" * bool(cause)
        for arrow, cause in TABLE["transitions"].items()
        for old, new in pairs(arrow)
    ]
    meanings = [f"| `{state}` | {meaning} |" for state, meaning in TABLE["states"].items()]
    text = "\n".join(
        ["```mermaid", "stateDiagram-v2", *arrows, "```", "", "| State | |", "|---|---|", *meanings, "", ""]
    )
    return re.sub(
        r"```mermaid\nstateDiagram.*?```\n\n(\| State .*?\n\n)?",
        lambda _: text,
        PAGE.read_text(),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    PAGE.write_text(page())
