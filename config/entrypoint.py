"""Runs a container's command, with the password's quotes and backslashes escaped, which Compose cannot do."""

import os
import sys

password = os.environ.pop("POSTGRES_PASSWORD", "")
escaped = password.replace("\\", "\\\\").replace("'", "\\'")
if url := os.environ.get("PGDURABLE_DATABASE_URL"):
    os.environ["PGDURABLE_DATABASE_URL"] = url.replace(f"password='{password}'", f"password='{escaped}'")
os.execvp(sys.argv[1], sys.argv[1:])
