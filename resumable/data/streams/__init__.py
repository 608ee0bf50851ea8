"""Data that can only be read from its beginning: an `IterableDataset`, or any other iterable.

- `records`: the values that the other files pass to each other. Read it first.
- `read_keys`: the random numbers that a stream gets.
- `lane`: one worker's reading of the stream, under keyed random numbers, and its way back to a place.
- `lane_workers`: the lanes in worker processes, and the way back for a worker that replaces a lost one.
- `lanes`: the batches of all of a rank's workers in turn, and the place that they have come to.
- `survey`: finding out at the first start whether the stream shares its samples among ranks and workers itself.
- `libraries`: what Hugging Face's streams and WebDataset's pipelines need.
- `source`: training steps from a stream.
- `format_1`: the place in a stream as the first release has stored it.
"""
