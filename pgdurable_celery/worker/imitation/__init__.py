"""What makes a node look to its task, and to Celery's tools, as if it had come in a message."""
