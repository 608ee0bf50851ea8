"""The processes of a run and the machines under them: ranks, signals, Slurm, seeding and determinism."""
