"""Sources that are no file format: arrays, datasets, iterables, and lists of files."""
