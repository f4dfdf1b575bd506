"""Private servers and workers on loopback, for the demo, `pgdurable dev` and tests."""
