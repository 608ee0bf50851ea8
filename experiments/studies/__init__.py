"""Studies whose results are in docs/reference/experiments.md."""
