unbroken: {preempt_every: 0, withhold: nothing}
exact: {preempt_every: 60}
no-position: {preempt_every: 60, withhold: position}
no-optimizer: {preempt_every: 60, withhold: optimizer}
no-random-state: {preempt_every: 60, withhold: random}
