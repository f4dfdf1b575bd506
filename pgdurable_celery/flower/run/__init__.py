"""A run's page. The graph shows each node once, and the history each time that one has run."""
