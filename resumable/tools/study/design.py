"""What a study varies, and how that becomes each cell's command. Values stay the text that the user typed."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from resumable.errors import ResumableError
from resumable.storage.secrets import Redactor

if TYPE_CHECKING:
    import yaml  # It is imported where it is used, as every cell and every report imports this module.

Values = dict[str, str]  # By the placeholder's name.
Variants = dict[str, Values]  # By the variant's name. The first is the baseline.

_NAME = r"[^\W\d][\w.-]*"
# Only a bare name in braces counts, so JSON needs no escaping. {{name}} stands for a literal {name}.
_PLACEHOLDER = re.compile(rf"\{{(?P<literal>\{{{_NAME}\}})\}}|\{{(?P<name>{_NAME})\}}")
_BUILT_IN_PLACEHOLDERS = {"out": "the run's folder", "seed": "its seed"}
_SEED_RANGE = re.compile(r"\s*(?P<first>[0-9]{1,19})(?:-(?P<last>[0-9]{1,19}))?\s*")
_MOST_SEEDS = 100_000  # In one range.
_YAML_MERGE = "tag:yaml.org,2002:merge"  # The key `<<`.


def parse_seeds(text: str) -> list[int]:
    """Read the value of --seeds.

    Args:
        text: Numbers and ranges, such as "1,2,3" or "1-5,9". A range includes both ends.
    """
    seeds: list[int] = []
    for part in text.split(","):
        seeds += _seed_range(part)
    _refuse_repeats(seeds, "--seeds")
    return seeds


def grid(axes: Sequence[str]) -> Variants:
    """A variant for every combination of values. Without axes, there is only the "baseline".

    Args:
        axes: The values of --vary, each such as "lr=0.01,0.001".
    """
    parsed = [_parse_axis(axis) for axis in axes]
    keys = [key for key, _ in parsed]
    _refuse_repeats(keys, "--vary")
    combinations = []
    for chosen in itertools.product(*(choices for _, choices in parsed)):
        combinations.append(dict(zip(keys, chosen, strict=True)))
    names = [name_from_values(values) or "baseline" for values in combinations]
    _refuse_repeats(names, "The grid")
    return dict(zip(names, combinations, strict=True))


def name_from_values(values: Values) -> str:
    """The name that --vary gives a variant, such as "lr=0.01 norm=yes".

    Args:
        values: The variant's values.
    """
    return " ".join(f"{key}={value}" for key, value in values.items())


def read_variants(path: Path) -> Variants:
    """Read the file of --variants. A later variant takes what it does not set from the first.

    Args:
        path: A YAML file with lines like `slow: {lr: 0.001}`.
    """
    import yaml

    variants: Variants = {}
    try:
        # Nodes keep their text, where loading would turn 010 into 8 and `no` into False.
        root = yaml.compose(path.read_text(encoding="utf-8-sig"), yaml.SafeLoader)
        variant_nodes = _yaml_mapping(root, "the file", path) if root else {}
        for name, variant_node in variant_nodes.items():
            value_nodes = _yaml_mapping(variant_node, f"the variant {name!r}", path)
            variants[name] = {key: _yaml_text(node, path) for key, node in value_nodes.items()}
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a credential.
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ResumableError(
            f"{path} is not YAML: {error.problem}{line}. Write lines like `slow: {{lr: 0.001}}`.",
            kind="variants_not_yaml",
        ) from None
    except (yaml.YAMLError, UnicodeDecodeError, RecursionError) as error:
        raise ResumableError(
            f"{path} is not YAML in UTF-8: {error}. Save it as UTF-8, with lines like `slow: {{lr: 0.001}}`.",
            kind="variants_not_yaml",
        ) from None
    if not variants:
        raise ResumableError(f"{path} names no variant. Write lines like `slow: {{lr: 0.001}}`.", kind="no_variants")
    baseline = next(iter(variants.values()))
    return {name: baseline | values for name, values in variants.items()}


def fill(word: str, values: Mapping[str, str]) -> str:
    """Replace each placeholder in a word by its value. Braces in a value are left alone.

    Args:
        word: Such as "--lr={lr}".
        values: A value for each placeholder in the word.
    """
    return _PLACEHOLDER.sub(lambda match: match["literal"] or values[match["name"]], word)


def check(command: Sequence[str], variants: Variants, fork: str | None) -> None:
    """Refuse a design whose cells would not be what the user means.

    Args:
        command: The words of the command, with their placeholders.
        variants: The variants.
        fork: The run that each cell is forked from, if any. Its placeholders count as used.
    """
    used: set[str] = set()
    for word in command:
        used |= _placeholders(word)
    for name, meaning in _BUILT_IN_PLACEHOLDERS.items():
        if name not in used:
            raise ResumableError(
                f"The command needs {{{name}}} where {meaning} goes, as in: "
                "-- python train.py --out {out} --seed {seed} --resume",
                kind="needs_placeholder",
            )
    used |= _placeholders(fork or "")
    for variant, values in variants.items():
        _check_variant(variant, values, used)


def _check_variant(variant: str, values: Values, used: set[str]) -> None:
    if not variant.strip() or not variant.isprintable():
        raise ResumableError(
            f"A variant's name must be one line of printable text, such as `slow`, but got {variant!r}.",
            kind="bad_variant_name",
        )
    for name, value in values.items():
        if name in _BUILT_IN_PLACEHOLDERS or not re.fullmatch(_NAME, name):
            raise ResumableError(
                f"{name!r} cannot be varied. Use one word as the name, other than `out` and `seed`; "
                "seeds are varied by --seeds.",
                kind="bad_varied_name",
            )
        if name not in used:
            raise ResumableError(
                f"{name} is varied, but the command never uses {{{name}}}. Add it, as in --{name} {{{name}}}.",
                kind="unused_name",
            )
        if "\0" in value:
            raise ResumableError(
                f"The {name} of {variant!r} holds a NUL character, which no command can take. Remove it.",
                kind="nul_in_value",
            )
    unset = sorted(used - values.keys() - _BUILT_IN_PLACEHOLDERS.keys())
    if unset:
        placeholder = "{" + unset[0] + "}"
        raise ResumableError(
            f"The command uses {placeholder}, which the variant {variant!r} does not set. "
            f"Vary it, or write {{{placeholder}}} for literal braces.",
            kind="unset_placeholder",
        )


def _placeholders(word: str) -> set[str]:
    return {match["name"] for match in _PLACEHOLDER.finditer(word) if match["name"]}


def _seed_range(text: str) -> range:
    if match := _SEED_RANGE.fullmatch(text):
        first = int(match["first"])
        last = int(match["last"] or first)
        if 0 <= last - first < _MOST_SEEDS:
            return range(first, last + 1)
    raise ResumableError(
        f"--seeds takes whole numbers, and rising ranges of up to {_MOST_SEEDS:,}, as in 1,2,3 or 1-5; not {text!r}.",
        kind="bad_seed_list",
    )


def _parse_axis(axis: str) -> tuple[str, list[str]]:
    """The name and the values of one --vary."""
    name, _, listed = axis.partition("=")
    if not listed:
        raise ResumableError(f"--vary takes a name and its values, as in lr=0.01,0.001; not {axis!r}.", kind="bad_vary")
    values = [value.strip() for value in listed.split(",")]
    _refuse_repeats(values, f"--vary {name}", name)
    return name.strip(), values


def _yaml_mapping(node: "yaml.Node", what: str, path: Path) -> dict[str, "yaml.Node"]:
    """The members of a node that must be a mapping, or else empty. `what` and `path` are for messages."""
    import yaml

    if isinstance(node, yaml.ScalarNode) and not node.value:
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise ResumableError(
            f"{path}: {what} must be a mapping. Write lines like `slow: {{lr: 0.001}}`.", kind="variants_not_mapping"
        )
    _refuse_repeats([_yaml_text(key, path) for key, _ in node.value], f"{path}: {what}")
    members: dict[str, yaml.Node] = {}
    for key, value in node.value:
        if key.tag == _YAML_MERGE:
            sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
            for source in sources:
                members = _yaml_mapping(source, what, path) | members  # What is set already wins.
        else:
            members[_yaml_text(key, path)] = value
    return members


def _yaml_text(node: "yaml.Node", path: Path) -> str:
    import yaml

    if not isinstance(node, yaml.ScalarNode):
        raise ResumableError(
            f"{path}, line {node.start_mark.line + 1}: a value is one word, and not a list or a mapping. "
            "Put it in quotes.",
            kind="variant_not_word",
        )
    return node.value


def _refuse_repeats(items: Iterable[object], where: str, name: str = "") -> None:
    """`name` is what the items are values of, which may show that they are credentials."""
    for item, count in Counter(items).items():
        if count > 1:
            shown = Redactor(None).value(item, name)
            raise ResumableError(f"{where} gives {shown!r} more than once. Remove the repeat.", kind="repeated")
