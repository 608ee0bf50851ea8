"""Where a run's curves, media and messages go."""
