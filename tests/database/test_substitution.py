"""Whatever text goes in as a value comes back from PostgreSQL as that value, wherever it stands."""

import inspect
import random
import re
from types import SimpleNamespace

import psycopg
import pytest

from pgdurable_celery import BadValue
from pgdurable_celery.graph import sql_lexer
from pgdurable_celery.graph.encoding import Shape
from pgdurable_celery.graph.sql_text import substitute
from pgdurable_celery.graph.values import Value

PIECES = [
    "'",
    "''",
    '"',
    "\\",
    "\\'",
    "$$",
    "$",
    "$v",
    "$_v$",
    "$q$",
    "{x}",
    "--",
    "/*",
    "*/",
    "\n",
    "\r",
    " ",
    ";",
    "E'",
    "1",
    "f",
    "x41",
    "é",
    "😀",
    "%s",
    "?",
    ",",
    "{",
    "NULL",
]

# Each selects one value, which is the text with these before and after it.
PLACES = [
    ("SELECT $v", "", ""),
    ("SELECT($v?)::text", "", ""),
    ("SELECT'a'||$v||'b'", "a", "b"),
    ("SELECT 'it''s $v!'", "it's ", "!"),
    ("SELECT '\\$v\\'", "\\", "\\"),
    ("SELECT E'\\'$v\\n'", "'", "\n"),
    ("SELECT e'\\x4$v'", "\x04", ""),
    ("SELECT E'\\\\$v \\$v'", "\\", " $v"),
    ("SELECT E'a' -- ' $v\n  '\\'$v'", "a'", ""),
    ("SELECT 'a'\n'\\$v'", "a\\", ""),
    ("SELECT $$<$v >$$", "<", " >"),
    ("SELECT $q$'$v $$ $q$", "'", " $$ "),
    ("SELECT /* ' /* $v */ \" */ $v -- '", "", ""),
    ("SELECT -- $v '\n$v AS \"'$v\"", "", ""),
    ("SELECT $v AS a$v", "", ""),
    ("SELECT $v$x$v$ || $v", "x", ""),
    ("SELECT '{x}'", "", ""),
    ("SELECT E'{x}'", "", ""),
    ("SELECT {sys_label}", "", ""),
    ("SELECT $row.c", "", ""),
    ("SELECT c FROM $row.*", "", ""),
    ("SELECT ($row.list::text[])[1]", "", ""),
    ("SELECT list[1] FROM $row.*", "", ""),
    ("SELECT j #>> '{}' FROM $row.*", "", ""),
    ("SELECT $object::jsonb ->> 'c'", "", ""),
    ("DO $body$ BEGIN PERFORM set_config('t.v', $v, false); END $body$", "", ""),
    (
        "DO LANGUAGE plpgsql $body$ BEGIN /* ' */ PERFORM set_config('t.v', E'<$v>', false); END $body$",
        "<",
        ">",
    ),
    ("DO 'BEGIN PERFORM set_config(''t.v'', ''<$v>'' || '''', false); END'", "<", ">"),
    ("CREATE OR REPLACE FUNCTION pg_temp.f() RETURNS text AS $body$ SELECT $v $body$ LANGUAGE sql", "", ""),
]


def scope(text, **variables):
    columns = (("c", "text"), ("list", "text[]"), ("j", "jsonb"))
    names = {
        "v": Value(text),
        "object": Value({"c": text}),
        "row": Value({"rows": [{"c": text, "list": [text], "j": text}], "row_count": 1}, Shape(rows=columns)),
    }
    return SimpleNamespace(
        lookup=names.get, binds=names.__contains__, variable={"x": text, "sys_label": text, **variables}.get
    )


@pytest.fixture(scope="module")
def ask(new_database):
    with new_database() as url, psycopg.connect(url, autocommit=True) as connection:

        def ask(statement):
            cursor = connection.execute(statement, binary=True)  # This refuses a second statement.
            follow_up = {"DO": "SELECT current_setting('t.v')", "CR": "SELECT pg_temp.f()"}.get(statement[:2])
            (row,) = (connection.execute(follow_up) if follow_up else cursor).fetchall()
            (value,) = row
            return value

        yield ask


@pytest.mark.parametrize(("template", "before", "after"), PLACES)
def test_text_comes_back(ask, template, before, after):
    rng = random.Random(template)
    for _ in range(200):
        text = "".join(rng.choices(PIECES, k=rng.randint(0, 6)))
        assert ask(substitute(template, scope(text))) == before + text + after, text


@pytest.mark.parametrize("number", [-3, 0, 2**70, -0.5, 1e-30])
def test_a_number_is_one_operand(ask, number):
    assert ask(substitute("SELECT (9-$v)::float8", scope(number))) == 9.0 - number
    assert float(ask(substitute("SELECT $v::text", scope(number)))) == number


def test_a_value_after_an_escape_string_does_not_take_on_its_rules():
    assert "\\'" not in substitute("SELECT E'a'\n$v", scope("\\"))


@pytest.mark.parametrize(
    ("template", "text", "reason"),
    [
        ("DO $$ BEGIN PERFORM $v; END $$", "a$$b", "closing tag"),
        ("DO $$ BEGIN EXECUTE 'SELECT $v'; END $$", "1", "USING"),
        ("DO $$ print($v) $$ LANGUAGE plpython3u", "1", "not SQL or PL/pgSQL"),
        ("SELECT U&'$v'", "1", "this kind of string"),
        ("SELECT X'$v'", "1", "this kind of string"),
        ("SELECT {quote} $v {quote}", "1", "may open a quote"),
        ("SELECT {dashes} $v", "1", "may open a quote"),
        ("SELECT {e}'$v'", "1", "may open a quote"),
        ("SELECT $v.*", "1", "invalid result format"),
        ("SELECT $v.c", "1", "neither a row set nor a JSON object"),
        ("SELECT $row.d", "1", "has no field 'd' .available: c, list, j"),
    ],
)
def test_a_reference_that_cannot_be_made_safe_says_why(template, text, reason):
    with pytest.raises(BadValue, match=reason):
        substitute(template, scope(text, quote="'", dashes="1 --", e="E"))


def test_the_lexer_has_no_possessive_group_which_early_python_3_11_matches_wrongly():
    assert not re.findall(r"\)[*+?]\+", inspect.getsource(sql_lexer))
