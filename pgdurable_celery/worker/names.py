"""The names of the engine's own tasks."""

SQL_TASK = "pgdurable.sql"
HTTP_TASK = "pgdurable.http"
COORDINATOR = "pgdurable.coordinator"
REPORT = "pgdurable.report"
REPORT_FAILURE = "pgdurable.report_failure"
MARKER = "pgdurable.marker"
