"""`tokenize` and `tokenize_chat`: from a tokenizer's name, folder or object to its exact ids.

A `source` says what a tokenizer is, as a `definition`: from its `files` alone for the `families` that we know, else
from the object. The `encoders` make rows of ids with it, on one of the `backends`. `stage` and `chat` hold the steps.
"""
