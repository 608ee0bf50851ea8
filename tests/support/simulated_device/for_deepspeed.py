"""Teaches DeepSpeed the simulated device. It is not part of `install()`, as importing DeepSpeed takes seconds."""

import functools
import os

import torch

from tests.support.simulated_device import memory, process_group


def install():
    # DeepSpeed picks an accelerator while it is imported, and only from its own list.
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.accelerator import cpu_accelerator, set_accelerator

    class SimulatedAccelerator(cpu_accelerator.CPU_Accelerator):
        """Its tensors are the device's. As on the CPU, DeepSpeed uses no streams with it."""

        def device_name(self, device_index=None):
            return memory.NAME if device_index is None else f"{memory.NAME}:{device_index}"

        def current_device_name(self):
            return self.device_name(0)

        def current_device(self):
            return 0

        def device_count(self):
            return 1

        def set_device(self, device_index):
            torch.sim.set_device(device_index)

        def synchronize(self, device_index=None):
            torch.sim.synchronize()

        def on_accelerator(self, tensor):
            return memory.is_on_device(tensor)

        def communication_backend_name(self):
            return process_group.BACKEND

        @property
        def FloatTensor(self):
            return functools.partial(torch.tensor, dtype=torch.float32, device=memory.NAME)

        @property
        def ByteTensor(self):
            return functools.partial(torch.tensor, dtype=torch.uint8, device=memory.NAME)

        @property
        def LongTensor(self):
            return functools.partial(torch.tensor, dtype=torch.int64, device=memory.NAME)

    set_accelerator(SimulatedAccelerator())
