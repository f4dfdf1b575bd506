"""Keeps a copy of each tenant's CRM contacts, however many webhooks say that they have changed."""

from celery import Celery

from pgdurable_celery import Debounce, Durable, Limit, ref, sql, task

app = Celery("sync")
durable = Durable(app)

crm = Limit("crm", rate="10/s")  # What the CRM allows all our workers together.
one_sync = Limit("sync", concurrency=1, per=ref("input.tenant"))


@app.task
def fetch(tenant, version):
    """A stand-in for the CRM's API."""
    return {"tenant": tenant, "version": version}


store = sql("""
    INSERT INTO copies VALUES ($contacts.tenant, $contacts.version, 1)
    ON CONFLICT (tenant) DO UPDATE SET version = excluded.version, syncs = copies.syncs + 1
""")

sync = durable.workflow(
    "sync",
    (task(fetch, ref("input.tenant"), ref("input.version")).named("contacts").limit(crm) >> store).limit(
        one_sync
    ),
    fair_by=ref("input.tenant"),
    debounce=Debounce(2, per=ref("input.tenant"), max_wait=60),
)

if __name__ == "__main__":
    webhooks = [{"tenant": tenant, "version": version} for version in range(1, 21) for tenant in (7, 8, 9)]
    runs = {sync.start(webhook) for webhook in webhooks}
    for run in runs:
        run.result(timeout=60)
    print(f"{len(webhooks)} webhooks, {len(runs)} syncs")
