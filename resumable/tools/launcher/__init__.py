"""`resumable run`: starts a node's ranks, and starts them again when they fail.

A *start* is one life of all the ranks. The first is that of a plain `python train.py`, and notes what the script
imports. A *warm process* then makes the same imports and waits, and the ranks of each later start are forks of it.

In the launcher's process, in the order in which to read them:

    options.py          the command's flags
    agent.py            the loop: meet the other nodes, start the ranks, watch them, decide
    local_ranks.py      this node's ranks during one start
    restart_policy.py   whether to start again, when, and with which code to exit
    nodes.py            how the nodes meet, and hear of each other during a start
    rank_starter.py     starts a rank, warm if it can
    children.py         the processes that the launcher owns
    guard.py            a process that ends them if the launcher is killed

In the ranks and the warm process. These import no torch, as a script may have things to do before it does:

    python_command.py   reads `python -u train.py`, and runs it as Python would
    entry.py            where these processes begin
    quick_exit.py       ends one that has failed, without the time that unloading torch takes
    import_log.py       notes what a rank imports
    warm_process.py     makes those imports, and forks
    fork_safety.py      notices an import that forks must not share

A run tells the launcher how far it has come through `resumable/distributed/launcher_link.py`.
"""
