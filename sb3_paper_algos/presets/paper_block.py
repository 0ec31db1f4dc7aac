"""The ``paper`` block of a config: its format, and the sources that it states for the config's values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sb3_paper_algos.errors import SettingError, format_unknown_name, prefix_errors
from sb3_paper_algos.presets import registry
from sb3_paper_algos.settings import validate_value

# The kinds of source that can give a value, in descending order of authority.
PUBLISHED_KINDS = ("paper", "code", "secondary")
SOURCE_LABELS = {
    "paper": "paper",
    "code": "authors' code",
    "secondary": "secondary source",
    "ours": "our choice",
    None: "source not stated",
}
_BLOCK_HINTS: dict[str, Any] = {
    "summary": str,
    "domain": Literal["Atari", "MuJoCo", "mazes"],
    "evaluation": dict[str, Any],
    "in_the_paper": bool,
    "papers_preset": str,
    "sources_as_in": str,
    "sources": dict[str, Any],
    "continuous_action_sources": dict[str, Any],
    "departures": list[str],
    "domain_departures": list[str],
}
_SOURCE_HINTS: dict[str, Any] = {"source": Literal["paper", "code", "secondary", "ours"], "unit": str, "note": str}


@dataclass(frozen=True)
class Source:
    """The source of one setting's value.

    :param kind: A key of ``SOURCE_LABELS``.
    :param values: The value that each kind of source gives. A file lists only those that differ from its own.
    """

    kind: str | None
    unit: str = ""
    note: str = ""
    values: dict[str | None, Any] = field(default_factory=dict)

    def get_authority(self) -> tuple[str | None, Any]:
        """Return the most authoritative kind that gives a value, and that value."""
        return next((kind, self.values[kind]) for kind in SOURCE_LABELS if kind in self.values)


@dataclass(frozen=True)
class PaperBlock:
    """The keys of the block; docs/provenance.md describes each."""

    summary: str = ""
    domain: str | None = None
    evaluation: dict[str, Any] = field(default_factory=dict)
    in_the_paper: bool = False
    papers_preset: str | None = None
    sources_as_in: str | None = None
    sources: dict[str, Source] = field(default_factory=dict)
    continuous_action_sources: dict[str, Source] = field(default_factory=dict)
    departures: list[str] = field(default_factory=list)
    domain_departures: list[str] = field(default_factory=list)


def parse_paper_block(document: Mapping[str, Any]) -> PaperBlock:
    """Return the validated ``paper`` block of a config, which is empty if ``document`` has none."""
    content = validate_value("paper", document.get("paper", {}), dict[str, Any])
    with prefix_errors("paper"):
        fields = _validate_fields({key: value for key, value in content.items() if value is not None}, _BLOCK_HINTS)
        for key in ("sources", "continuous_action_sources"):
            with prefix_errors(key):
                fields[key] = {name: _parse_source(name, entry) for name, entry in fields.get(key, {}).items()}
        if "sources_as_in" in fields:
            with prefix_errors("sources_as_in"):
                registry.check_algorithm(fields["sources_as_in"])
    return PaperBlock(**fields)


def read_paper_block(algo: str, preset: str | None = None) -> PaperBlock:
    name, document = registry.read_preset(algo, preset)
    with prefix_errors(name):
        return parse_paper_block(document)


def _parse_source(name: str, entry: Any) -> Source:
    if isinstance(entry, list | tuple) and len(entry) == 2:  # [unit, note], which has no source kind
        unit, note = ("" if text is None else str(text) for text in entry)
        return Source(None, unit, note)
    if not isinstance(entry, Mapping):
        raise SettingError(f"{name} must be a mapping such as {{source: paper, note: Table 1}}, not {entry!r}")
    with prefix_errors(name):
        fields = _validate_fields(entry, _SOURCE_HINTS | dict.fromkeys(PUBLISHED_KINDS, Any))
        if "source" not in fields:
            raise SettingError("the key 'source' is missing; expected paper, code, secondary or ours")
        kind = fields["source"]
        if kind in fields:
            raise SettingError(
                f"{kind}: {fields[kind]!r} conflicts with source: {kind}, which means the config's value"
            )
    values: dict[str | None, Any] = {other: fields[other] for other in PUBLISHED_KINDS if other in fields}
    return Source(kind, fields.get("unit", ""), fields.get("note", ""), values)


def _validate_fields(content: Mapping[str, Any], hints: dict[str, Any]) -> dict[str, Any]:
    for key in content:
        if key not in hints:
            raise SettingError(format_unknown_name("key", key, hints))
    return {key: validate_value(key, value, hints[key]) for key, value in content.items()}
