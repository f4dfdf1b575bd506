"""The client's side of the store: the queries behind `Durable`, the commands and the pages."""
