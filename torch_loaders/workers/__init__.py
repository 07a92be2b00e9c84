"""Making items in threads and processes, in order."""
