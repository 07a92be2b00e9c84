"""JSON Lines, and JSON files that hold an array of objects."""
