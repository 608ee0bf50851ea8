"""The state of a script that has built its own models and optimizers, and has told the run of none.

Read the modules in this order:

    discovery       finds the models, optimizers, schedulers and loaders among the script's objects
    group           the objects that the script has built before one of its loops, and how they are restored
    models          their weights and optimizers, with `rank_state` for what differs between the ranks
    grafts          the layers that a loop puts into a model
    sharding        the same under `fully_shard`
    data_objects    what a loop changes in its samplers and data sets
    provider        all groups together, as one part of a checkpoint
"""
