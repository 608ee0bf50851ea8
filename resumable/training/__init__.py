"""Our own training loop: `Run`, `fit` and `Step`."""
