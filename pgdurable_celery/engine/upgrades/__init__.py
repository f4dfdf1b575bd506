"""Moving a run to another graph, for an upgrade or a fork."""
