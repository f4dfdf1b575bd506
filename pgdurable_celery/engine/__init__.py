"""How a run advances: state and events go in, writes and commands come out. No I/O, no clock.

Each time a node is entered it gets an *execution*, keyed by node and map item, in a *generation*
that counts the iterations of the scopes around it. A node is entered at most once in a generation,
and ends once. `advance` applies a batch of events and then lets the graph settle: a node that ends
tells its parent, whose kind (in `kinds`) enters another child or ends in turn, until all that is
left is waiting for work, a timer, a signal or a child run.

An event counts only if its execution is still running in the generation that the event names, so
events may come late, twice or out of order. A step reads only its own ancestors and the names it
uses, so its cost does not depend on the size of the graph or the age of the run.
"""

#: Rises whenever a run can use something that an older engine would get wrong. See `df._runs.level`.
LEVEL = 2
