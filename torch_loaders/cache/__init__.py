"""`cache`, `save` and `load`: keys, the format of a part, and the folders that hold parts."""
