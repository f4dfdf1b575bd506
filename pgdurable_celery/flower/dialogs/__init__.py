"""The dialogs. Each says what it will do and to whom, and on confirmation does that and nothing else."""
