"""What a study varies, and how that becomes each cell's command. Values stay the text that the user typed."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from resumable.errors import ResumableError
from resumable.storage.secrets import Redactor

Values = dict[str, str]
Variants = dict[str, Values]  # By name. The first is the baseline.

_NAME = r"[^\W\d][\w.-]*"
# Only a bare name in braces counts, so JSON needs no escaping. {{name}} stands for a literal {name}.
_PLACEHOLDER = re.compile(rf"\{{(?P<literal>\{{{_NAME}\}})\}}|\{{(?P<name>{_NAME})\}}")
_BUILT_IN = {"out": "the run's folder", "seed": "its seed"}
_MOST_SEEDS = 100_000


def parse_seeds(text: str) -> list[int]:
    """Of "1,2,3" or "1-5,9"."""
    seeds: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,19})(?:-([0-9]{1,19}))?\s*", part)
        if not match or not 0 <= int(match[2] or match[1]) - int(match[1]) < _MOST_SEEDS:
            raise ResumableError(
                f"--seeds takes whole numbers and ranges, as in 1,2,3 or 1-5; not {part!r}.", kind="bad_seed_list"
            )
        seeds += range(int(match[1]), int(match[2] or match[1]) + 1)
    _refuse_repeats(seeds, "--seeds")
    return seeds


def grid(axes: Sequence[str]) -> Variants:
    """Every combination of axes such as "lr=0.01,0.001"."""
    choices = []
    for axis in axes:
        name, _, text = axis.partition("=")
        if not text:
            raise ResumableError(
                f"--vary takes a name and its values, as in lr=0.01,0.001; not {axis!r}.", kind="bad_vary"
            )
        values = [value.strip() for value in text.split(",")]
        _refuse_repeats(values, f"--vary {name}", name)
        choices.append([(name.strip(), value) for value in values])
    _refuse_repeats((axis[0][0] for axis in choices), "--vary")
    combinations = list(itertools.product(*choices))
    names = [" ".join(f"{name}={value}" for name, value in pairs) or "baseline" for pairs in combinations]
    _refuse_repeats(names, "The grid")
    return dict(zip(names, map(dict, combinations), strict=True))


def read_variants(path: Path) -> Variants:
    """From a YAML mapping of names to values. A later variant takes what it does not set from the first."""
    import yaml

    def members(node: yaml.Node | None, what: str) -> dict[str, yaml.Node]:
        if isinstance(node, yaml.ScalarNode) and not node.value:
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise ResumableError(
                f"{path}: {what} must be a mapping. Write lines like `slow: {{lr: 0.001}}`.",
                kind="variants_not_mapping",
            )
        _refuse_repeats((text(key) for key, _ in node.value), f"{path}: {what}")
        found: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if key.tag == "tag:yaml.org,2002:merge":
                for merged in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    found = members(merged, what) | found
            else:
                found[text(key)] = value
        return found

    def text(node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise ResumableError(
                f"{path}, line {node.start_mark.line + 1}: a value is one word. Put it in quotes.",
                kind="variant_not_word",
            )
        return node.value

    try:
        # Nodes keep their text, where loading would turn 010 into 8 and `no` into False.
        root = yaml.compose(path.read_text(encoding="utf-8-sig"), yaml.SafeLoader)
        variants = {
            name: {key: text(value) for key, value in members(node, f"the variant {name!r}").items()}
            for name, node in (members(root, "the file") if root else {}).items()
        }
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a credential.
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ResumableError(f"{path} is not YAML: {error.problem}{line}.", kind="variants_not_yaml") from None
    except (yaml.YAMLError, UnicodeDecodeError, RecursionError) as error:
        raise ResumableError(f"{path} is not YAML in UTF-8: {error}", kind="variants_not_yaml") from None
    if not variants:
        raise ResumableError(f"{path} names no variant. Write lines like `slow: {{lr: 0.001}}`.", kind="no_variants")
    return {name: next(iter(variants.values())) | values for name, values in variants.items()}


def placeholders(word: str) -> set[str]:
    return {match["name"] for match in _PLACEHOLDER.finditer(word) if match["name"]}


def fill(word: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda match: match["literal"] or values[match["name"]], word)


def check(command: Sequence[str], variants: Variants, fork: str | None) -> None:
    """Refuse a design whose cells would not be what the user means."""
    used = set[str]().union(*map(placeholders, command))
    if unused := [name for name in _BUILT_IN if name not in used]:
        raise ResumableError(
            f"The command needs {{{unused[0]}}} where {_BUILT_IN[unused[0]]} goes: "
            "-- python train.py --out {out} --seed {seed} --resume",
            kind="needs_placeholder",
        )
    used |= placeholders(fork or "")
    for variant, values in variants.items():
        if not variant.strip() or not variant.isprintable():
            raise ResumableError(
                f"A variant's name is one line of printable text; not {variant!r}.", kind="bad_variant_name"
            )
        for name, value in values.items():
            if name in _BUILT_IN or not re.fullmatch(_NAME, name):
                raise ResumableError(
                    f"{name!r} cannot be varied: a name is one word, other than `out` and `seed`.",
                    kind="bad_varied_name",
                )
            if name not in used:
                raise ResumableError(f"{name} is varied, but the command never uses {{{name}}}.", kind="unused_name")
            if "\0" in value:
                raise ResumableError(
                    f"The {name} of {variant!r} holds a NUL character, which no command can take.", kind="nul_in_value"
                )
        if unknown := sorted(used - values.keys() - _BUILT_IN.keys()):
            raise ResumableError(
                f"The command uses {{{unknown[0]}}}, which the variant {variant!r} does not set. "
                f"Vary it, or write {{{{{unknown[0]}}}}} for literal braces.",
                kind="unset_placeholder",
            )


def _refuse_repeats(items: Iterable[object], where: str, name: str = "") -> None:
    for item, count in Counter(items).items():
        if count > 1:
            raise ResumableError(f"{where} gives {Redactor(None).value(item, name)!r} more than once.", kind="repeated")
