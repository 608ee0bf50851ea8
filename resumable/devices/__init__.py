"""Working with an accelerator: not waiting for it, copying to and from it, and keeping its kernels deterministic.

It goes through `torch.accelerator` and the device's own module, so that the same code runs on CUDA and on the tests'
simulated device.
"""
