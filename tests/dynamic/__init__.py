"""Workflows that are decided at run time."""
