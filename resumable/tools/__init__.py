"""What works on runs from outside: the command line, studies, diff, replay and the check."""
