"""Reading the tensors in a file of `torch.save`, without running any code that the file names."""

import pickletools
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

# A file of the format before torch 1.6 begins with four pickles, the last of which is the saved object.
_OLD_FORMAT_PICKLES = 4
# Pickles name these modules as Python 2 did.
_RENAMED_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
# A class whose name ends like this, such as AttrDict or the CfgNode of yacs, is taken for a kind of dict.
_MAPPING_ENDINGS = ("dict", "cfgnode")


class Ignored:
    """Takes the place of an object that was saved beside the weights, such as an argparse.Namespace."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _IgnoredMapping:
    """Takes the place of a kind of dict, as torch puts items only into those that it knows."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def load_torch_file(path: Path) -> Any:
    """What the file holds, with `Ignored` for each object that `weights_only=True` does not allow.

    The classes and functions that the file names are neither imported nor called.

    Args:
        path: The file. Its tensors are mapped into memory and read on use, except in the format before torch 1.6.
    """
    is_zip = zipfile.is_zipfile(path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else _globals_in_old_format(path)
    stand_ins: list[Any] = [(_stand_in_for(name), name) for name in names]
    with torch.serialization.safe_globals(stand_ins):  # torch prefers what it allows by default to these.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)


def _stand_in_for(class_name: str) -> type:
    is_mapping = class_name.lower().endswith(_MAPPING_ENDINGS)
    return _IgnoredMapping if is_mapping else Ignored


def _globals_in_old_format(path: Path) -> list[str]:
    """The full names of the classes and functions that the file refers to, found without unpickling it."""
    names = set()
    with path.open("rb") as file:
        for _ in range(_OLD_FORMAT_PICKLES):
            for operation, argument, _position in pickletools.genops(file):
                if operation.name == "GLOBAL":
                    module, _space, name = str(argument).partition(" ")
                    module = _RENAMED_MODULES.get(module, module)
                    names.add(f"{module}.{name}")
    return sorted(names)
