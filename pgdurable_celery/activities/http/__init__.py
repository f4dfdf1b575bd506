"""The HTTP node. `activity.py` is the way in."""
