"""Studies whose results are in docs/ablations.md."""
