"""A tokenizer's or processor's files, as tensors of bytes in a run's checkpoints.

They are stored like frozen weights: once for all checkpoints, with a checksum, and copied into a fork.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from resumable.errors import ResumableError
from resumable.storage.bundle.reader import Bundle

# The entry of a checkpoint that holds each model's files. It is no identifier, so no model can have this name.
TOKENIZERS = "tokenizer-files"

Files = dict[str, torch.Tensor]


def tokenizer_files(tokenizer: Any) -> Files:
    """What `save_pretrained` writes, by each file's path inside the folder.

    Args:
        tokenizer: A tokenizer, feature extractor or processor.

    Raises:
        ResumableError: Its `save_pretrained` has failed.
    """
    files = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            tokenizer.save_pretrained(folder)
        except Exception as error:
            raise ResumableError(
                f"The tokenizer cannot be stored, as its save_pretrained raised {error!r}. "
                "Fix that, or leave tokenizer= out of rs.Model and save the tokenizer yourself.",
                kind="tokenizer_not_storable",
            ) from error
        for path in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
            data = path.read_bytes()
            if path.name == "tokenizer.json":
                data = _without_last_call(data)
            name = path.relative_to(folder).as_posix()
            files[name] = torch.from_numpy(np.frombuffer(data, np.uint8).copy())
    return files


def stored_files(bundle: Bundle, model: str) -> Files:
    """The files that a checkpoint holds for a model, which may be none.

    Args:
        bundle: The checkpoint.
        model: The model's name in the run.
    """
    return bundle.load(TOKENIZERS, model) if bundle.keys(TOKENIZERS, model) else {}


def _without_last_call(data: bytes) -> bytes:
    """A fast tokenizer saves the padding and truncation of its last call, though each call sets them anew.

    With them, a start that found its data set tokenized already would store other bytes than one that did not.
    """
    content = json.loads(data) | {"padding": None, "truncation": None}
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()
