"""What a node does: run a statement, or make a request. Nothing here knows of Celery."""
