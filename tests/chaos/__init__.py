"""`make chaos`: random workflows under random faults, judged from the data."""
