"""From a Python function to an ordinary graph.

A variable is a name, and an assignment is a VALUE node that binds it. An expression becomes data, once the calls in it have been
taken out as nodes of their own. `return` and `continue` are breaks out of a labelled BLOCK.

`source` reads the function, and `variables` checks how it uses its variables. `statements`, `blocks`, `step_calls`, `calls` and
`expressions` each add to the `Frame` that writes the nodes.
"""
