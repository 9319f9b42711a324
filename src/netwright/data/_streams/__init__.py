"""Datasets that are read from files, front to back: `Shards`, and `Packed` rows of tokens."""
