"""Corpora that are read one shard at a time."""
