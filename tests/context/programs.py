"""Python that both a worker and a starter run, to set up a package. Each notes what it sees in `marks`."""

TENANT = """
import threading
from celery import signals
from tests.support.tasks import write_mark
here = threading.local()

@signals.before_task_publish.connect(weak=False)
def add(headers, **_):
    headers["tenant"] = getattr(here, "tenant", None) or "public"
    if getattr(here, "user", None):
        headers["user"] = here.user

@signals.task_prerun.connect(weak=False)
def enter(task, **_):
    here.tenant, here.user = task.request.get("tenant"), task.request.get("user")

@app.task(name="look")
def look(tag):
    write_mark(tag, f"{here.tenant} {here.user}")
"""

_DJANGO = """
import django, psycopg
from django.conf import settings
from tests.support.tasks import write_mark
given = psycopg.conninfo.conninfo_to_dict(os.environ["PGDURABLE_DATABASE_URL"])
database = {name.upper(): given.get(name, "") for name in ("host", "port", "user", "password")} | {"NAME": given["dbname"]}
"""

STRUCTLOG = (
    _DJANGO
    + """
import structlog
settings.configure(INSTALLED_APPS=["django_structlog"], DJANGO_STRUCTLOG_CELERY_ENABLED=True, SECRET_KEY="x")
django.setup()
from django_structlog.celery.steps import DjangoStructLogInitStep
app.steps["worker"].add(DjangoStructLogInitStep)
@app.task(name="look")
def look(tag):
    write_mark(tag, str(structlog.contextvars.get_contextvars().get("request_id")))
"""
)

SCHEMAS = (
    _DJANGO
    + """
settings.configure(
    INSTALLED_APPS=["django.contrib.contenttypes", "django_tenants"], SHARED_APPS=["django_tenants"],
    TENANT_APPS=["django.contrib.contenttypes"], TENANT_MODEL="unused.Tenant", TENANT_DOMAIN_MODEL="unused.Domain",
    DATABASES={"default": database | {"ENGINE": "django_tenants.postgresql_backend"}},
    DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
)
django.setup()
from django.db import connection
from django_tenants.postgresql_backend.base import FakeTenant
from tenant_schemas_celery.app import CeleryApp
from tenant_schemas_celery.task import TenantTask
TenantTask.get_tenant_for_schema = classmethod(lambda cls, schema_name: FakeTenant(schema_name))
app = CeleryApp("schemas")
app.conf.update(json.loads(os.environ["TEST_CELERY"]))
app.set_default()
durable = Durable(app)
@app.task(name="look")
def look(tag):
    write_mark(tag, connection.schema_name)
"""
)

SENTRY = """
import sentry_sdk
from tests.support.tasks import write_mark

class ToMarks(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            write_mark("events", f"{event['contexts']['trace']['trace_id']} {event['tags'].get('pgdurable.run')}")

def set_up(**_):
    sentry_sdk.init("http://key@127.0.0.1/1", transport=ToMarks, traces_sample_rate=1)
"""

OPEN_TELEMETRY = """
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from tests.support.tasks import write_mark

class ToMarks(SpanProcessor):
    def on_end(self, span):
        if span.name in {"run/boom", "run/pgdurable.sql"}:
            write_mark("events", f"{span.context.trace_id:032x} {span.attributes.get('pgdurable.run')}")

def set_up(**_):
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(ToMarks())
    CeleryInstrumentor().instrument()
"""
