"""`to_torch("cuda")` in a pass: `feed` decides what runs in which thread, and `streams` makes the calls to CUDA."""
