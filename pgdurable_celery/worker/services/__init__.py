"""What a worker's main process does in threads of its own."""
