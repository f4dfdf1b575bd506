"""Every way of starting a run applies the same things."""
