"""Looking through and editing the JSON tree that `state_tree.encode` gives, without decoding it, and without torch."""

import json
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from resumable.storage.bundle.pieces import joined

# The keys and indices that lead from the top of a state to one of its values.
Place = tuple[Any, ...]

MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}


def describe(place: Place) -> str:
    """Spell a place as Python would, such as state['model']['bias'], for a message.

    Args:
        place: Where a value is in the state.
    """
    return "state" + "".join(f"[{key!r}]" for key in place)


def is_tensor_node(node: Any) -> bool:
    """Whether a node stands for a tensor.

    Args:
        node: Any part of a tree.
    """
    return isinstance(node, dict) and node.get("$") == "tensor"


def source_of(node: Any) -> tuple[Any, ...]:
    """What the nodes of tied weights have in common, and no others do, apart from those of empty tensors.

    Args:
        node: A tensor's node.
    """
    return repr(node["pieces"]), tuple(node["shape"]), node["dtype"]


def children(node: Any) -> dict[Any, Any]:
    """The entries of an encoded mapping, still encoded.

    Args:
        node: The node of a mapping whose keys are plain values.
    """
    return dict(node["items"]) if "$" in node else node


def leaves(node: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """The nodes of tensors, and the plain values, each with its place.

    Args:
        node: A tree, or any part of one.
        place: Where `node` is in the whole state.
    """
    kind = node.get("$") if isinstance(node, dict) else None
    if kind == "tensor" or type(node) not in (dict, list):
        yield place, node
    elif kind in MAPPINGS:
        for key, item in node["items"]:
            name = key if isinstance(key, str) else json.dumps(key)
            yield from leaves(item, (*place, name))
    else:
        entries = node.items() if isinstance(node, dict) else enumerate(node)
        for key, item in entries:
            # The "items" of a tuple or a set belong to the encoding, and are no key of the state.
            is_wrapper = kind and key == "items"
            yield from leaves(item, place if is_wrapper else (*place, key))


def replace_texts(node: Any, replace: Callable[[str], str]) -> None:
    """Change the strings in a tree, in place. Those that say where a tensor is stored stay.

    Args:
        node: A tree, or any part of one.
        replace: Gives the new text for each key and each value.
    """
    if isinstance(node, list):
        for number, item in enumerate(node):
            node[number] = replace(item) if isinstance(item, str) else item
            replace_texts(item, replace)
    elif isinstance(node, dict) and not is_tensor_node(node):
        entries = [list(entry) for entry in node.items()]
        replace_texts(entries, replace)
        node.clear()
        node.update({key: item for key, item in entries})


def merge(trees: list[Any]) -> Any:
    """Make one tree with the entries and the tensors' pieces of several.

    Args:
        trees: One for each rank, in their order. Where several hold a plain value, the first one's is taken.
    """
    first = trees[0]
    if len(trees) == 1 or not isinstance(first, dict):
        return first
    if is_tensor_node(first):
        pieces = [piece for tree in trees for piece in tree["pieces"]]
        return {**first, "pieces": joined(pieces)}
    if "$" in first:
        return first
    by_key = defaultdict(list)
    for tree in trees:
        for key, item in tree.items():
            by_key[key].append(item)
    return {key: merge(items) for key, items in by_key.items()}


def rename_files(node: Any, names: dict[str, str]) -> None:
    """Make a tree's tensors point to other files, in place.

    Args:
        node: A tree, or any part of one.
        names: The new name by the old one. Other files keep theirs.
    """
    if is_tensor_node(node):
        for piece in node["pieces"]:
            piece["file"] = names.get(piece["file"], piece["file"])
    elif isinstance(node, dict | list):
        items = node.values() if isinstance(node, dict) else node
        for item in items:
            rename_files(item, names)
