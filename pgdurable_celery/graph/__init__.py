"""What a workflow is: nodes, builders, values and references. No I/O."""
