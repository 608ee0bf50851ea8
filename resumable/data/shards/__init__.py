"""Corpora that are read a few shards at a time.

A shard is read from a local file in which any record can be found at once: the user's own, or else a copy in a cache.
So every worker reads just its own records, and no shard is held in memory.

- `sharded_data`: what a loader needs of any corpus in shards.
- `corpus`: `rs.Shards`, the class that users make.
- `mixture`: `rs.ShardMixture`, several corpora in chosen proportions.
- `paths` and `source_file`: finding the files, and reading their bytes from a disk or a store.
- `formats/`: which kinds of file can be read, and how. Add a shard format there.
- `index` and `function_key`: where each record is and how long, which is kept on disk.
- `cache`: the local copies of shards that are remote, compressed or in Parquet.
- `read_ahead`: making the next shards ready while training goes on.
"""
