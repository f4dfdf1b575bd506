"""What a run looks like from outside: inferred statuses and the drawing of its graph."""
