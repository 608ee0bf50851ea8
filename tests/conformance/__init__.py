"""Other people's optimizers, schedulers, models, metrics and transforms, each stopped and resumed at zero tolerance."""
