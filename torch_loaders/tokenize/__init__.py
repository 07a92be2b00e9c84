"""`tokenize` and `tokenize_chat`: from a tokenizer's name, folder or object to its exact ids.

`source` says what the tokenizer is, quickly. `encoder` runs it, on one of the `backends`.
"""
