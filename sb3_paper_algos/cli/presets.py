"""The ``presets`` command."""

from argparse import Namespace
from typing import Any

from sb3_paper_algos.errors import InputError
from sb3_paper_algos.presets import provenance, registry
from sb3_paper_algos.presets.factory import list_config_notes
from sb3_paper_algos.presets.paper_block import SOURCE_LABELS, Source, read_paper_block
from sb3_paper_algos.presets.run_config import NOTES_BLOCK, RunConfig, load_run_config
from sb3_paper_algos.settings import get_init_parameters


def print_table(rows: list[list[str]]) -> None:
    widths = [min(max(map(len, column)), 34) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def run_presets_command(arguments: Namespace) -> None:
    if arguments.algo is not None:
        return _print_preset(arguments.algo, arguments.env, arguments.preset)
    if arguments.env or arguments.preset:
        raise InputError("--env and --preset require --algo")
    rows = [["algorithm", "preset", "description"]]
    for algo in registry.ALGORITHMS | registry.BASELINES:
        for name in registry.list_presets(algo):
            rows.append([algo, name, read_paper_block(algo, name).summary])
    print_table(rows)
    print("\nFor values, units and sources: sb3-paper presets --algo A [--env ID] [--preset P]")


def _print_preset(algo: str, env_id: str | None, preset: str | None) -> None:
    blocks = [name for name in registry.read_preset(algo, preset)[1] if name != NOTES_BLOCK]
    if not blocks:
        raise InputError(f"preset {preset!r} of {algo} has no block of settings; expected an env id, atari or default")
    default_env_id = {"atari": "PongNoFrameskip-v4", "default": "CartPole-v1"}.get(blocks[0], blocks[0])
    run_config = load_run_config(algo, env_id or default_env_id, preset)
    print(f"{algo}, preset {preset or registry.DEFAULT_PRESET}: {read_paper_block(algo, preset).summary}")
    print(f"Presets: {', '.join(registry.list_presets(algo))}. Blocks: {', '.join(blocks)}. Shown: {run_config.block}.")
    print(*list_config_notes(run_config), sep="\n")
    print_table([["setting", "value", "unit", "source", "note"], *_build_rows(run_config)])
    if deviations := provenance.list_paper_deviations(run_config):
        print("\nDepartures:", *deviations, sep="\n  ")


def _build_rows(run_config: RunConfig) -> list[list[str]]:
    """Build a row for each value that the preset sets, or that has a stated source."""
    reference = provenance.find_reference(run_config)
    reference_sources = reference.sources if reference else {}
    # A preset other than the reference has its own sources, which are not compared with the paper's.
    is_reference = reference is not None and run_config.preset in (None, registry.DEFAULT_PRESET, reference.preset)
    own_sources = {} if is_reference else read_paper_block(run_config.algo, run_config.preset).sources
    own_sources = {key: source for key, source in own_sources.items() if not _is_class_default(run_config, key)}
    fallback_kind = None if registry.is_registered(run_config.algo, run_config.preset) else "ours"
    rows = []
    for key, value in provenance.get_audited_values(run_config).items():
        source = own_sources.get(key) or _match_source(reference_sources.get(key), value, fallback_kind)
        if (
            key in own_sources
            or key in reference_sources
            or key.partition(".")[0] in run_config.config
            or key.startswith("evaluation ")
        ):
            alternatives = [
                f"{SOURCE_LABELS[kind]}: {provenance.format_value(other)}"
                for kind, other in source.values.items()
                if other != value and other is not None
            ]
            note = "; ".join(filter(None, [*alternatives, source.note]))
            rows.append([key, provenance.format_value(value), source.unit, SOURCE_LABELS[source.kind], note])
    return rows


def _is_class_default(run_config: RunConfig, key: str) -> bool:
    return key not in run_config.config and key in get_init_parameters(registry.get_algorithm_class(run_config.algo))


def _match_source(source: Source | None, value: Any, fallback_kind: str | None) -> Source:
    """Return ``source`` with the kind whose value is ``value``; if none is, with ``fallback_kind`` and no note."""
    if source is None:
        return Source(fallback_kind)
    kinds = [kind for kind in SOURCE_LABELS if kind in source.values and source.values[kind] == value]
    if kinds:
        return Source(kinds[0], source.unit, source.note, source.values)
    return Source(
        fallback_kind, source.unit, "", {kind: other for kind, other in source.values.items() if kind != "ours"}
    )
