"""Turning the tensors of `torch.nn.utils.prune` back into ordinary weights, which is all that Hugging Face loads."""

from resumable.training.hugging_face.conversion import Tensors

# Pruning replaces a parameter `weight` with the parameter `weight_orig` and the buffer `weight_mask`.
ORIGINAL = "_orig"
MASK = "_mask"


def apply_masks(weights: Tensors) -> tuple[Tensors, list[str]]:
    """Do to a state dict what `torch.nn.utils.prune.remove` does to a module.

    Args:
        weights: A state dict, which is not changed.

    Returns:
        The state dict with ordinary weights, and the names of those among them that were pruned.
    """
    plain = dict(weights)
    pruned = []
    for key, original in weights.items():
        name = key.removesuffix(ORIGINAL)
        mask = weights.get(name + MASK)
        if name in weights or mask is None or mask.shape != original.shape:
            continue
        plain[name] = mask.to(original.dtype) * original
        del plain[key]
        del plain[name + MASK]
        pruned.append(name)
    return plain, pruned
