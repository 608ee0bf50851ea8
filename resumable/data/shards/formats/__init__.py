"""The file formats that `rs.Shards` reads.

To add one, write a subclass of `ShardFormat`, put it in `FORMATS` before `JsonLines`, and name it in the docstring of
`Shards`. After changing what a format's `scan` returns, raise `LAYOUT_VERSION` in `index.py`.
"""

from resumable.data.shards.formats.arrow import Arrow, Parquet
from resumable.data.shards.formats.base import ShardFormat
from resumable.data.shards.formats.json_lines import JsonLines
from resumable.data.shards.formats.tar import Tar

# The first that matches a file's name reads it.
FORMATS: list[type[ShardFormat]] = [Parquet, Arrow, Tar, JsonLines]
