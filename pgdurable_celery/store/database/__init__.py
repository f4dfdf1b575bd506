"""Connections, and running a query on one of ours or on the caller's."""
