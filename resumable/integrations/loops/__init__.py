"""A script's own `for` loops.

A stage is a loop that is inside no other. A step is an iteration with no loop inside it. Read in this order:

    run             what the script calls, and the iterator that its `for` statement gets
    dispatcher      opens and closes the run, and decides how each wrapped iterable is read
    nest            what happens when a loop is entered, goes on and ends
    stage           keeps the script's objects and files in step with its loops
    level           one running loop, and its position
    ended_stages    keeps the state in which each stage has ended
    way_back        how a resumed script gets to where it was
    variables       which variables are state
    milestones      the small values that code between the loops needs on that way
    lost_state      finds what no checkpoint can hold
    open_graphs     puts off a save until a loss of several steps has been sent backward
    wrappers        enumerate, progress bars and whatever else stands between a loop and its `for`
    side_readers    wrapped loaders that are read with next()
"""
