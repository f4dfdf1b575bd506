"""Settings: keyword arguments of `Durable`, else `PGDURABLE_*` environment variables."""

from __future__ import annotations

import difflib
import logging
import os
import re
from collections.abc import Collection
from datetime import timedelta
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StringConstraints, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from pgdurable_celery.errors import ConfigurationError

logger = logging.getLogger(__name__)

PREFIX = "PGDURABLE_"
SECRET_PREFIX = f"{PREFIX}SECRET_"

Seconds = Annotated[
    float,
    BeforeValidator(lambda given: given.total_seconds() if isinstance(given, timedelta) else given),
    Field(ge=0, allow_inf_nan=False),
]
Namespace = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[A-Za-z0-9_.-]{1,63}$")]


def _words(given: object) -> object:
    words = given.replace(",", " ").split() if isinstance(given, str) else given
    if not (isinstance(words, Collection) and all(isinstance(each, str) for each in words)):
        raise ValueError('give a list of names or patterns, such as "*"')
    return words


#: A list, or one text with commas. Without `str` in the type, pydantic would want a variable to hold JSON.
Words = Annotated[
    tuple[str, ...] | str,
    BeforeValidator(_words),
]
DEFAULT_NAMESPACE = "default"
MIB = 1024 * 1024


class Settings(BaseSettings):
    """See docs/settings.md."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    database_url: str | None = Field(None, repr=False)
    broker_url: str | None = Field(None, repr=False)
    result_backend: str | None = Field(None, repr=False)
    queue: str | None = None
    adopt: Words = ()
    namespace: Namespace = DEFAULT_NAMESPACE
    run_ahead: Seconds = 0.25
    lease: Annotated[Seconds, Field(ge=1)] = 15
    max_deaths: int = Field(5, ge=1)
    opaque_deadline: Annotated[Seconds, Field(gt=0)] = 3600
    unknown_task_timeout: Seconds = 60
    retention: Seconds = 30 * 86_400
    http_allow: Words = ()
    http_proxy: str | None = Field(None, repr=False)
    max_result_bytes: int = Field(16 * MIB, ge=1024, le=128 * MIB)

    @property
    def idle_limit(self) -> float:
        """How long a transaction that holds the engine's locks may stand idle."""
        return 2 * self.lease

    @field_validator("database_url")
    @classmethod
    def _drop_driver(cls, url: str | None) -> str | None:
        """Accept SQLAlchemy's postgresql+driver:// spelling, and asyncpg's ssl=."""
        if url and "+asyncpg:" in url:
            url = re.sub(r"([?&])ssl=", r"\1sslmode=", url)
        return url and re.sub(r"^(postgres(?:ql)?)\+\w+://", r"\1://", url.strip())


def load_settings(**given: Any) -> Settings:
    """Settings from the arguments that are not None, then from the environment."""
    for name in given.keys() - Settings.model_fields.keys():
        raise ConfigurationError(f"there is no setting {name!r}{_suggestion(name)}")
    for variable in os.environ:
        name = variable.removeprefix(PREFIX).lower()
        is_ours = variable.startswith(PREFIX) and not variable.startswith(SECRET_PREFIX)
        if is_ours and name not in Settings.model_fields and _suggestion(name):
            logger.warning("%s is not a setting%s", variable, _suggestion(name))
    try:
        return Settings(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise ConfigurationError(
            f"the setting {name} ({PREFIX}{name.upper()}) is not valid: {problem['msg']}"
        ) from None


def _suggestion(name: str) -> str:
    close = difflib.get_close_matches(name, Settings.model_fields, n=1, cutoff=0.75)
    return f"; did you mean {close[0]} ({PREFIX}{close[0].upper()})?" if close else ""
