"""Corpora that are read one shard at a time.

- `corpus`: `rs.Shards`, the class that users make.
- `formats`: which kinds of file can be read, and how. Add a shard format there.
- `index`: each shard's record count and lengths, which are kept on disk.
- `reader`: which shards are held in memory during training.
"""
