"""Celery settings for a fleet of workers. CELERY_CONFIG_MODULE=celeryconfig selects this file.

pgdurable needs none of them, and changes none itself. The URLs come from PGDURABLE_ variables.
"""

# Wait for the broker, which may start later than the worker does.
broker_connection_retry_on_startup = True
broker_connection_max_retries = None

# A prefetched node waits behind whatever its worker is doing, however slow that is.
worker_prefetch_multiplier = 1

# Flower would turn events on by itself, but only some seconds after a worker has started.
worker_send_task_events = True

# Results are in PostgreSQL. Redis keeps only the counts of chords, and losing one costs only time.
result_expires = 3600
