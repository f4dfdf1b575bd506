"""What a slot does: it takes work, runs or sends it, and records how that ended."""
