"""The settings of each kind of node, as they are stored in its `query`, and a node's options."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from pgdurable_celery.errors import GraphError
from pgdurable_celery.graph import cron, sql_text
from pgdurable_celery.graph.refs import NAME, Expression
from pgdurable_celery.graph.templates import Template

MAX_SECONDS = 1000 * 365 * 86_400
Seconds = Annotated[int, Field(ge=0, le=MAX_SECONDS)] | Annotated[float, Field(ge=0, le=MAX_SECONDS)]
Duration = Seconds | Expression


class Model(BaseModel):
    model_config = ConfigDict(frozen=True)

    @classmethod
    def checked(cls, fields: object) -> Self:
        """Validate, turning pydantic's report into one line."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            if problem["type"] == "value_error":
                raise GraphError(str(problem["ctx"]["error"])) from None
            name = problem["loc"][0] if problem["loc"] else "the settings"
            raise GraphError(f"{name} is not valid: {problem['msg']}") from None


class RetryPolicy(Model):
    attempts: int | None = Field(None, ge=1, le=100)
    delay: Seconds = 0.1
    max_delay: Seconds = 30
    jitter: float = Field(0, ge=0, le=1)
    never: tuple[str, ...] = ()
    statuses: tuple[int, ...] = ()


class Options(Model):
    """What a node passes on to the work below it, unless that says otherwise."""

    retry: RetryPolicy | None = None
    celery: dict[str, Any] = {}
    #: The Celery options that have refs in them.
    celery_refs: dict[str, Template] = {}
    #: The names of the branches that its own branch of a join waits for. This one is not passed on.
    after: tuple[str, ...] = ()
    #: In a canvas, whether a sequence's later steps are a chain or callbacks. A task can cancel either: see `Value.stops`.
    sequel: Literal["chain", "callbacks"] | None = None

    # Links are left out on purpose: they would run tasks that no grant was checked for.
    CELERY: ClassVar = frozenset(
        {"queue", "exchange", "routing_key", "priority", "countdown", "eta", "expires", "time_limit",
         "soft_time_limit", "serializer", "compression", "shadow", "headers", "delivery_mode"}
    )  # fmt: skip

    @field_validator("celery", "celery_refs")
    @classmethod
    def _known(cls, options: dict[str, Any]) -> dict[str, Any]:
        for name in options.keys() - cls.CELERY:
            raise ValueError(f"a node cannot set {name!r}; it can set {', '.join(sorted(cls.CELERY))}")
        return options


class Config(Model):
    #: Fields that pg_durable writes even when they are null or have their default.
    ALWAYS: ClassVar[tuple[str, ...]] = ()

    #: The line of a function that it was compiled from. It is empty for a node that people are not shown.
    source: str | None = None

    @classmethod
    def from_query(cls, query: str | None, **more: object) -> Self:
        try:
            fields = json.loads(query or "{}")
            return cls.checked(fields | more if isinstance(fields, dict) else fields)
        except json.JSONDecodeError:
            raise GraphError("query must be valid JSON config") from None

    def to_query(self) -> str | None:
        fields = {name: getattr(self, name) for name in self.ALWAYS}
        fields |= self.model_dump(mode="json", exclude_defaults=True, by_alias=True)
        return json.dumps(fields, separators=(",", ":"), ensure_ascii=False) if fields else None

    def paths(self) -> Iterator[str]:
        """What the node reads, such as `order.id`. One that may lead nowhere is cut to `order?`."""
        for _, field in self:
            if isinstance(field, Template | Expression):
                yield from field.paths()


class Sql(Config):
    text: str

    @classmethod
    def from_query(cls, query: str | None, **more: object) -> Self:
        return cls.checked({"text": query})

    def to_query(self) -> str:
        return self.text

    def paths(self) -> Iterator[str]:
        return sql_text.referenced_paths(self.text)


class Part(Model):
    name: str
    data_b64: str
    filename: str | None = None
    content_type: str | None = None


class Http(Config):
    ALWAYS = ("url", "method", "body", "headers", "timeout_seconds")

    url: str
    method: Literal["GET", "POST", "PUT", "DELETE", "PATCH", "HEAD", "OPTIONS"] = "POST"
    body: str | None = None
    headers: dict[str, Any] | None = None
    timeout_seconds: Seconds = 30
    json_body: Template | None = None
    parts: tuple[Part, ...] | None = None
    raise_for_status: bool = False

    def paths(self) -> Iterator[str]:
        yield from super().paths()
        # Elsewhere a $word may be plain text, as in OData's ?$top=5 or a GraphQL variable.
        yield from re.findall(rf"(?:^|[/=])\$({NAME})\.\w", self.url)


@dataclass(frozen=True)
class Membership:
    """A task's place in a canvas, which Celery would have told it in its message."""

    steps_after: int = 0
    links: int = 0
    #: The number of its group within the canvas, and its own within that.
    group: int | None = None
    index: int | None = None
    #: The name of the body, if it is in a chord's header.
    chord: str | None = None
    #: A chord's body waits for the end of its chain.
    is_awaited: bool = False
    #: For an errback: it is part of a larger canvas, so it gets only the failed task's id.
    gets_id: bool = False
    #: For an errback of a chord's body, when the header fails: that body's name, and whether it gets a ChordError.
    body: str | None = None
    gets_chord_error: bool = False
    #: The header's results hold a group's. Celery then words the `ChordError` differently, and gives it no cause.
    has_nested_header: bool = False


@dataclass(frozen=True)
class Posting:
    """Where a node finds the message of an adopted call, and what becomes of what its task sends on. See `adoption`."""

    #: Its row in `df._tasks`.
    key: int
    #: The key of the step that closes the chord which waits for it.
    chord: int | None = None
    #: The first key and the outline of the messages that the following nodes expect from it.
    follows: tuple[int, str] | None = None
    #: Among how many branches the room for a join's result is shared.
    share: int = 1


class Task(Config):
    task: str = Field(min_length=1)
    #: The id that Celery is to know it by, if its signature had one.
    task_id: str | None = Field(default=None, min_length=1, max_length=255)
    #: For an adopted call, which has no `arguments` here.
    message: Posting | None = None
    arguments: Template = Template(value=[[], {}])
    #: The step before's result goes first among the arguments, as for Celery's `.s()`.
    takes_previous: bool = False
    #: Called as Celery calls a `link_error` callback.
    is_errback: bool = False
    canvas: Membership | None = None
    #: It runs in a transaction that also records its outcome.
    is_atomic: bool = False
    #: Used when the node has no retry policy, in place of the run's number.
    attempts: int | None = Field(None, ge=1, le=100)

    @model_validator(mode="after")
    def _not_reserved(self) -> Self:
        if self.task.startswith(("celery.", "pgdurable.")) and not self.message:
            raise ValueError(
                f"{self.task} is one of Celery's or the engine's own tasks; for a canvas use from_canvas()"
            )
        return self


class Sleep(Config):
    seconds: Duration = 0
    until: Template | None = None

    @classmethod
    def from_query(cls, query: str | None, **more: object) -> Self:
        return super().from_query(query if "{" in (query or "") else f'{{"seconds":{query}}}')

    def to_query(self) -> str | None:
        is_plain = not (self.until or self.source or isinstance(self.seconds, Expression))
        return str(self.seconds) if is_plain else super().to_query()


class Schedule(Config):
    cron_expr: str
    tz: str | None = None

    @model_validator(mode="after")
    def _parses(self) -> Self:
        cron.ticks(self.cron_expr, self.tz, 0)
        return self


class Signal(Config):
    ALWAYS = ("signal_name", "timeout_seconds")

    signal_name: str = Field(min_length=1, max_length=250)
    timeout_seconds: Duration | None = None
    match: Template | None = None


class Break(Config):
    ALWAYS = ("break_value",)

    break_value: str | None = None  # from SQL
    value: Template | None = None  # from Python
    #: It ends the nearest BLOCK with this label, and not the nearest loop.
    label: str | None = None


class Block(Config):
    label: str
    #: For a whole function: the precision and the rounding that its module has set for `Decimal`, if any.
    decimals: tuple[Annotated[int, Field(ge=1, le=1000)], Annotated[str, Field(pattern="^ROUND_")]] | None = (
        None
    )


class Fail(Config):
    reason: str = ""
    #: For a function's `raise`: the error's classes and message.
    classes: tuple[str, ...] = ()
    message: Expression | None = None
    #: It raises again the error of a handler around it. The nearest is 0.
    handler: int | None = Field(None, ge=0)


class Constant(Config):
    value: Template


class Emit(Config):
    value: Template
    stream: Template


class Reply(Config):
    event: Template
    value: Template


class Conditional(Config):
    condition: Expression | None = None


class If(Conditional):
    condition_type: Literal["result_has_rows"] | None = None
    result_name: str = ""

    def paths(self) -> Iterator[str]:
        yield from super().paths()
        if self.condition_type:
            yield self.result_name


class Loop(Conditional):
    min_interval: Duration = 1
    max_failures: int = Field(10, ge=1)
    #: It is a function's: a failure ends it, and its iterations have no names of their own.
    is_strict: bool = False


class Join(Config):
    fail_fast: bool = False


class Map(Config):
    items: Template
    concurrency: int = Field(100, ge=1, le=10_000)
    item_name: str = Field("item", pattern=f"^{NAME}$")
    on_error: Literal["stop", "collect"] = "stop"
    #: False for `for_each`, whose result is only its counts.
    gather: bool = True


class Child(Config):
    workflow: str | None = None
    input: Template = Template()
    key: Template = Template()
    #: It is written among the node's options. In the query, which is text, it would be escaped anew at each
    #: level of nesting. Graphs stored before schema version 3 have it there. Without it, the workflow is found by its name.
    graph: str | None = Field(None, exclude=True)
    #: Those of the workflow that the graph came from, written beside it. See `Definition.settings`.
    settings: dict[str, Any] | None = Field(None, exclude=True)

    @model_validator(mode="after")
    def _says_what_to_start(self) -> Self:
        if not (self.graph or self.workflow):
            raise ValueError("a child needs a graph, or a workflow's name")
        return self

    def to_query(self) -> str:
        return super().to_query() or "{}"


class Timeout(Config):
    seconds: Duration


class Catch(Config):
    on: tuple[str, ...] = ()
    reraise: bool = False
    #: It is a `finally`: the handler runs however the node ends, and that ending stands unless the handler fails or breaks.
    always: bool = False
    #: It calls the errbacks of a chord whose header has failed. If it is silent, no chord around it calls its own.
    chord: Literal["tells", "silent"] | None = None


class Rule(Model):
    """One limit, as a node names it."""

    name: str = Field(min_length=1, max_length=200)
    concurrency: int | None = Field(None, ge=0, lt=2**31)
    rate_count: int | None = Field(None, ge=0, lt=2**31)
    rate_period: float | None = Field(None, gt=0, lt=1e12)
    per: Expression | None = None
    #: How many permits the node takes. By default, one.
    cost: Expression | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.rate_count is None) != (self.rate_period is None):
            raise ValueError("a rate needs both a count and a period")
        return self


class Limits(Config):
    limits: tuple[Rule, ...] = Field(min_length=1, max_length=16)

    def paths(self) -> Iterator[str]:
        for rule in self.limits:
            for read in filter(None, (rule.per, rule.cost)):
                yield from read.paths()


class Compensate(Config):
    if_started: bool = False
    #: The name of a list of what there is to undo. While that is empty, the undo is not needed.
    duties: str | None = None


BY_KIND: dict[str, type[Config]] = {
    "SQL": Sql,
    "THEN": Config,
    "IF": If,
    "JOIN": Join,
    "LOOP": Loop,
    "BREAK": Break,
    "RACE": Config,
    "SLEEP": Sleep,
    "WAIT_SCHEDULE": Schedule,
    "HTTP": Http,
    "HTTP_MULTIPART": Http,
    "SIGNAL": Signal,
    "TASK": Task,
    "FAIL": Fail,
    "VALUE": Constant,
    "MAP": Map,
    "CHILD": Child,
    "TIMEOUT": Timeout,
    "CATCH": Catch,
    "COMPENSATE": Compensate,
    "LIMIT": Limits,
    "BLOCK": Block,
    "EMIT": Emit,
    "REPLY": Reply,
}
