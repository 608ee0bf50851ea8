"""The kinds of state that a run has, so that every client of the life cycle stores them under the same keys."""
