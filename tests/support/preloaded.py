"""What the server that forks the ranks imports once, so that no rank has to."""

import gc
import importlib

import torch

import resumable as rs
from tests.support.devices import DEVICE
from tests.support.simulated_device import for_deepspeed

_LIBRARIES = ["torch._dynamo", "torch._inductor.config", "torch.distributed.fsdp", "hypothesis.strategies", "pytest"]
_SUPPORT = ["tests.support.errors", "tests.support.launchers", "tests.support.reference", "tests.support.toy"]

for name in _LIBRARIES + _SUPPORT:
    importlib.import_module(name)
for name in rs.__all__:
    getattr(rs, name)
if DEVICE == "sim":
    for_deepspeed.install()
# With a GPU, importing DeepSpeed starts CUDA, after which a process cannot be forked.
if DEVICE == "sim" or not torch.cuda.device_count():
    # It imports the other two at its first use, which would take seconds on every rank.
    for name in "deepspeed", "torch._inductor.compile_fx", "torch.utils.cpp_extension":
        importlib.import_module(name)

# A rank's first full collection would otherwise walk, and so copy, every page that it shares with the server.
gc.freeze()
