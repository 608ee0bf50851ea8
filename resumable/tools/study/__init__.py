"""Studies: many runs that differ by design, and what their differences mean."""
