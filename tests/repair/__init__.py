"""Finding, pausing, upgrading, forking and erasing runs."""
