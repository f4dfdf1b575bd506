"""What the commands share: finding the app, and reading and printing JSON."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import click
import msgspec
from celery.app.utils import find_app

from pgdurable_celery.client.durable import Durable
from pgdurable_celery.errors import ConfigurationError

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def load_durable() -> Durable:
    name = click.get_current_context().obj
    if name is None:
        return Durable()
    try:
        app = find_app(name)
    except (ImportError, AttributeError) as error:
        raise ConfigurationError(f"cannot load the Celery app {name!r}: {error}") from None
    app.loader.import_default_modules()
    durable = getattr(app, "pgdurable", None)
    if not isinstance(durable, Durable):
        raise ConfigurationError(
            f"the Celery app {name!r} has no Durable: add `durable = Durable(app)` beside it"
        )
    durable._gateway.default = None  # A framework's connection would never be committed here.
    return durable


class Json(click.ParamType):  # type: ignore[type-arg]
    """JSON itself, `@file` or a file's name, or `-` for standard input."""

    name = "json"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> object:
        if not isinstance(value, str):
            return value
        try:
            # From bytes, json finds the encoding: UTF-8, 16 or 32, with or without a mark.
            if value.startswith("@") or value.lower().endswith(".json"):
                return json.loads(Path(value.removeprefix("@")).read_bytes())
            return json.loads(sys.stdin.buffer.read() if value == "-" else value)
        except OSError as error:
            self.fail(f"cannot read {error.filename}: {error.strerror}", param, ctx)
        except UnicodeDecodeError:
            self.fail("the file is not Unicode text: save it as UTF-8", param, ctx)
        except (ValueError, RecursionError) as error:
            self.fail(f"not valid JSON: {error}. Give JSON, @FILE, or - for standard input", param, ctx)


def print_json(data: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(data, enc_hook=_plain)))


def _plain(given: object) -> object:
    return list(given) if isinstance(given, list) else str(given)
