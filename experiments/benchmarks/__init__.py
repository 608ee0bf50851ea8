"""Timings. Each prints medians of runs that were interleaved with those it is compared to."""
