"""Learning-rate schedules, parameter groups and ScaledAdam. Users reach them as `rs.optim`."""
