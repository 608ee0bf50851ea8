"""resumable on an accelerator, beside a bare loop, Accelerate and torch's own ways to save.

Each benchmark is a module with a function `measure`: `gpt2`, `small`, `waits` and `save`. They share the models in
`jobs` and the training loops in `loops`. `runner` starts each in a process of its own, and `results` holds what they
give back.
"""
