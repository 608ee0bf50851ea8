"""What a run does by itself about errors, dead ranks and hangs. Read the modules in this order:

recovery    what the life cycle calls
rescue      saving the last finished step when the ranks can no longer talk
mirror      giving each rank a copy of what only another has, while they still can
hand_over   the files through which they agree afterwards
watchdog    noticing that a step stands still; with `stacks` for saying where
"""
