"""The workers' side of the store: taking work, recording verdicts, and advancing runs."""
