"""Paths, object stores, decompression and text, and what a file format must provide."""
