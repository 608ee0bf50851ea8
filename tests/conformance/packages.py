"""Makes the packages in `apart.txt` importable. Import it before any of them, and before transformers."""

import importlib
import os
import sys
from pathlib import Path

import torch

os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")  # No network.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
sys.path.append(str(Path(sys.prefix, "apart")))
if torch.version.cuda is None:
    # torchvision's compiled operators need a CUDA build of torch. Its Python side only needs these two to be declared.
    for operator in "nms", "qnms":
        torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")

timm = importlib.import_module("timm")
timm_optimizers = importlib.import_module("timm.optim")
timm_schedulers = importlib.import_module("timm.scheduler")
torchao_optimizers = importlib.import_module("torchao.optim")
