"""The processes of a run, and the machines under them."""
