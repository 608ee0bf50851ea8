"""A loader's worker processes, each of which can be replaced when it dies or gets stuck.

torch's `DataLoader` cannot do that. Its workers share one queue, whose lock a killed one may hold for ever, and its
SIGCHLD handler raises in the middle of whatever the training process is doing. Ours are unknown to that handler.

- `pool`: starts, replaces and ends the workers. Read it first.
- `worker`: one worker, as the training process sees it.
- `serving`: what runs inside a worker.
- `launchers`: starting a replacement that has the data set as the first workers got it.
- `patience`: how long a batch may take before its worker counts as stuck.
- `channel`: the connection to one other process.
- `parcels`: turning a batch into bytes and shared memory, and back.
- `pinning`: putting batches in pinned memory, off the training thread.
- `in_order`: the batches of a data set that is read by index, from such workers.
"""
