"""Tar shards and images. This package is written against `torch_loaders.extend` alone, as anyone else's could be."""
