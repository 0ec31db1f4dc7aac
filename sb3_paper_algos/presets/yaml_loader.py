"""A safe YAML loader with limits on size and depth, conventional number parsing and readable errors."""

import os
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from sb3_paper_algos.errors import InputError, prefix_errors
from sb3_paper_algos.number_parsing import parse_number

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 100_000  # after alias expansion

_TAG = "tag:yaml.org,2002:"
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?$|[-+]?\.(inf|nan)$", re.IGNORECASE)


class _Loader(yaml.SafeLoader):
    """Parses numbers as decimal. YAML 1.1 parses ``1e-4`` as a string, ``010`` as 8 and ``1:30`` as 90."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        if kind is yaml.ScalarNode and implicit[0]:
            if _NUMBER.match(value):
                return f"{_TAG}float"
            if value == "None":
                return f"{_TAG}null"
            if tag in (f"{_TAG}int", f"{_TAG}float", f"{_TAG}timestamp", f"{_TAG}value"):
                return f"{_TAG}str"
        return tag

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        try:
            return parse_number(re.sub(r"\.(?=inf|nan)", "", node.value.lower()))
        except ValueError:
            return node.value  # validation reports it with the setting's name

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        line_by_key: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in line_by_key:
                    raise InputError(
                        f"{key.value!r} is given twice, on lines {line_by_key[key.value]} and {key.start_mark.line + 1}"
                    )
                line_by_key[key.value] = key.start_mark.line + 1
        return node

    def compose_sequence_node(self, anchor: Any) -> yaml.SequenceNode:
        node = super().compose_sequence_node(anchor)
        for first, second in pairwise(node.value):
            is_adjacent = first.id == second.id == "scalar" and second.start_mark.index == first.end_mark.index + 1
            if is_adjacent and re.fullmatch(r"[1-9]\d{0,2},0\d\d", text := f"{first.value},{second.value}"):
                raise InputError(
                    f"line {first.start_mark.line + 1}: {text} in a list is two numbers; write {text.replace(',', '')}"
                )
        return node

    def construct_pairs_as_dict(self, node: yaml.SequenceNode) -> dict:
        return dict(*self.construct_sequence(node, deep=True))

    def reject_tag(self, node: yaml.Node) -> None:
        raise InputError(f"line {node.start_mark.line + 1}: the tag {node.tag.replace(_TAG, '!!')} is not plain data")


for _type_name in ("int", "float"):
    _Loader.add_constructor(f"{_TAG}{_type_name}", _Loader.construct_number)
# RL Zoo writes these two tags into its run directories.
_Loader.add_constructor(f"{_TAG}python/object/apply:collections.OrderedDict", _Loader.construct_pairs_as_dict)
_Loader.add_constructor(f"{_TAG}python/tuple", lambda loader, node: tuple(loader.construct_sequence(node, deep=True)))  # type: ignore[arg-type]
_Loader.add_constructor(None, _Loader.reject_tag)


def _check_limits(content: bytes | str) -> None:
    """Check the value count and the depth that alias expansion would produce, without expanding any alias."""
    sizes_by_anchor: dict[str, tuple[int, int]] = {}  # anchor -> (value count, depth)
    open_nodes: list[list[Any]] = [[None, 0, 0]]  # [anchor, value count, depth]
    for event in yaml.parse(content, _Loader):
        anchor, value_count, depth = getattr(event, "anchor", None), 1, 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append([anchor, 1, 0])
            sizes_by_anchor.pop(anchor, None)  # type: ignore[arg-type]
            anchor, value_count = None, 0
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, value_count, depth = open_nodes.pop()
            depth += 1
        elif isinstance(event, yaml.AliasEvent):
            if anchor not in sizes_by_anchor:
                raise InputError(f"line {event.start_mark.line + 1}: the alias *{anchor} is undefined or recursive")  # type: ignore[union-attr]
            value_count, depth = sizes_by_anchor[anchor]
        if anchor is not None:
            sizes_by_anchor[anchor] = (value_count, depth)
        parent = open_nodes[-1]
        parent[1:] = parent[1] + value_count, max(parent[2], depth)
        if len(open_nodes) - 1 + depth > MAX_DEPTH:
            raise InputError(f"the document is nested more than {MAX_DEPTH} levels deep")
        if parent[1] > MAX_VALUES:
            raise InputError(f"the document has more than {MAX_VALUES:,} values once its aliases are expanded")


def parse_yaml(content: bytes | str) -> Any:
    """Parse a YAML document. Bytes must be UTF-8, or UTF-16 with a byte order mark."""
    try:
        _check_limits(content)
        return yaml.load(content, _Loader)
    except yaml.reader.ReaderError as error:
        raise InputError(f"not UTF-8 text (at position {error.position}); save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        hint += "; replace the no-break spaces (U+00A0) with ASCII spaces" * (b"\xc2\xa0" in os.fsencode(content))
        raise InputError(f"line {error.problem_mark.line + 1}: {error.problem}{hint}") from None  # type: ignore[union-attr]
    except (TypeError, KeyError, ValueError) as error:
        raise error if isinstance(error, InputError) else InputError(f"a tagged value is malformed: {error}") from None


def read_yaml(path: str | os.PathLike) -> dict[str, Any]:
    """Read a YAML file whose top-level value is a mapping."""
    with prefix_errors(path):
        if Path(path).suffix == ".py":
            raise InputError("a config must be YAML; a Python config would have to be executed")
        try:
            with open(path, "rb") as stream:
                content = stream.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"cannot be read ({error.strerror})") from None
        if len(content) > MAX_BYTES:
            raise InputError(f"the file is larger than {MAX_BYTES // 1024} kB")
        document = parse_yaml(content)
        if not isinstance(document, dict):
            raise InputError("the file is empty" if document is None else "expected a mapping of `key: value` lines")
        return document
