"""Streams, asks and stopping."""
