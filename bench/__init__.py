"""`make bench`: the same work on this package and on its peers."""
