"""The sources of a config's values, and its departures from the published values."""

import inspect
import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from gymnasium import spaces

from sb3_paper_algos.envs import registration
from sb3_paper_algos.envs.atari import NatureAtari
from sb3_paper_algos.envs.pixels import RenderedPixels
from sb3_paper_algos.presets import registry
from sb3_paper_algos.presets.environments import build_env, resolve_wrappers_and_kwargs
from sb3_paper_algos.presets.paper_block import SOURCE_LABELS, PaperBlock, Source, read_paper_block
from sb3_paper_algos.presets.run_config import RunConfig, load_run_config
from sb3_paper_algos.settings import get_init_parameters

# Settings that do not affect the learned weights.
_IGNORED_SETTINGS = {
    "env",
    "training",
    "ray_address",
    "verbose",
    "seed",
    "device",
    "tensorboard_log",
    "stats_window_size",
    "update_route",
    "held_out_states",
    "held_out_interval_steps",
    "optimize_memory_usage",
    "monitor_kwargs",
    "callback",
    "_init_setup_model",
}
# Domain name -> (membership test for an env spec, example env id).
_DOMAINS = {
    "Atari": (registration.is_atari, "ALE/Pong-v5"),
    "MuJoCo": (registration.is_mujoco, "HalfCheetah-v5"),
    "mazes": (lambda spec: spec.name in ("PaperMaze-Small", "PaperMaze-Medium"), "PaperMaze-Small-v0"),
}
# Marks a departure that the reference preset shares, which therefore does not affect comparability.
STANDING_PREFIX = "standing: "
_FORMAT_1_DEPARTURE = re.compile(r"(?P<key>[\w. ]+): (?P<value>.*) \(paper: (?P<reference>.*)\)")


@dataclass(frozen=True)
class Reference:
    """The preset that is closest to an algorithm's paper, against which a run is compared.

    :param in_domain: Whether the run's env is in ``domain``. If not, ``values`` are those of its example env.
    :param sources: The source of each setting, which includes the value of the preset that states it.
    :param departures: Standing departures that no setting expresses.
    """

    preset: str | None
    domain: str
    in_domain: bool
    values: dict[str, Any]
    sources: dict[str, Source]
    departures: list[str]


def _get_defaults(cls: Any) -> dict[str, Any]:
    parameters = get_init_parameters(cls).values() if inspect.isclass(cls) else []
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def flatten_settings(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= flatten_settings(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = list(value) if isinstance(value, tuple) else value
    return flat


def resolve_values(run_config: RunConfig) -> dict[str, Any]:
    """Return every setting that affects training, including defaults. Nested keys are dotted, as in ``-params``."""
    wrappers, env_kwargs = resolve_wrappers_and_kwargs(run_config, training=True)
    values = (
        {"n_envs": 1}
        | _get_defaults(registry.get_algorithm_class(run_config.algo))
        | run_config.config
        | {"env_kwargs": env_kwargs}
    )
    values["env_wrapper"] = [getattr(wrapper, "__name__", str(wrapper)) for wrapper, _ in wrappers]
    for wrapper, kwargs in wrappers:
        is_package_wrapper = inspect.isclass(wrapper) and issubclass(wrapper, NatureAtari | RenderedPixels)
        values |= (
            _get_defaults(wrapper) | kwargs if is_package_wrapper else {getattr(wrapper, "__name__", "wrapper"): kwargs}
        )
    return flatten_settings({key: value for key, value in values.items() if key not in _IGNORED_SETTINGS})


def get_audited_values(run_config: RunConfig) -> dict[str, Any]:
    """Return ``resolve_values`` with the wrappers as classes, plus the evaluation protocol."""
    wrappers = [wrapper for wrapper, _ in resolve_wrappers_and_kwargs(run_config, training=True)[0]]
    protocol = {f"evaluation {key}": run_config.protocol.get(key) for key in ("epsilon", "episodes")}
    return resolve_values(run_config) | {"env_wrapper": wrappers} | protocol


def _read_reference_blocks(algo: str, preset: str | None) -> dict[str | None, PaperBlock]:
    """Return the ``paper`` blocks of the default preset and then the reference preset, by preset name."""
    default = read_paper_block(algo)
    if default.sources_as_in:
        default = replace(default, sources=read_paper_block(default.sources_as_in).sources | default.sources)
    # A stored run may name a preset that is no longer registered.
    is_reference = preset in registry.list_presets(algo) and read_paper_block(algo, preset).in_the_paper
    name = preset if is_reference else default.papers_preset
    return {None: default} | ({name: read_paper_block(algo, name)} if name else {})


def _bind_sources(sources: dict[str, Source], values: dict[str, Any]) -> dict[str, Source]:
    return {
        key: replace(source, values=source.values | {source.kind: values.get(key)}) for key, source in sources.items()
    }


def _has_continuous_actions(run_config: RunConfig) -> bool:
    with closing(build_env(run_config, training=False, n_envs=1, seed=None)) as env:
        return isinstance(env.action_space, spaces.Box)


def find_reference(run_config: RunConfig) -> Reference | None:
    """Return the reference of ``run_config``, or None for an algorithm without one, such as an SB3 baseline."""
    blocks = _read_reference_blocks(run_config.algo, run_config.preset)
    domain = blocks[None].domain
    if domain is None:
        return None
    is_in_domain, example_env_id = _DOMAINS[domain]
    in_domain = is_in_domain(registration.find_env_spec(run_config.env_id))
    sources: dict[str, Source] = {}
    continuous_sources: dict[str, Source] = {}
    departures: list[str] = []
    for preset, block in blocks.items():
        values = get_audited_values(
            load_run_config(run_config.algo, run_config.env_id if in_domain else example_env_id, preset)
        )
        sources |= _bind_sources(block.sources, values)
        continuous_sources |= _bind_sources(block.continuous_action_sources, values)
        departures += block.departures + (block.domain_departures if in_domain else [])
    if continuous_sources and not in_domain and _has_continuous_actions(run_config):
        sources |= continuous_sources
    return Reference(preset, domain, in_domain, values, sources, departures)


def list_paper_deviations(run_config: RunConfig) -> list[str]:
    """List the differences between ``run_config`` and the published experiment, or our choice for its values.

    A value is compared with the most authoritative source that gives one, and that source is named. Departures that
    the reference preset shares come last, and start with ``STANDING_PREFIX``.
    """
    reference = find_reference(run_config)
    if reference is None:
        return []
    values = get_audited_values(run_config)
    changes, standing = [], []
    if reference.in_domain:
        keys = [*values, *reference.values]
    else:
        changes.append(f"{run_config.env_id} is outside the reference preset's domain, {reference.domain}")
        keys = [key for key in values if key not in ("env_wrapper", "policy", "evaluation epsilon")]
    keys += [key for key in reference.sources if key.startswith("policy_kwargs.")]  # absent from `values` if not set
    for key in dict.fromkeys(keys):
        value, source = values.get(key), reference.sources.get(key)
        kind, expected = source.get_authority() if source else (None, reference.values.get(key))
        if value == expected or key == "evaluation episodes":  # the report checks each score's episode count
            continue
        text = _format_departure(key, value, kind, expected)
        if source and value == reference.values.get(key):
            standing.append(f"{text}; {source.note}" if source.note else text)
        else:
            changes.append(text)
    return changes + [STANDING_PREFIX + text for text in standing + reference.departures]


def read_departures(record: Mapping[str, Any]) -> list[str]:
    """Return a run record's departures. Format 1 attributes every reference value to the paper; correct that."""
    algo, recorded = record["algo"], record.get("departures", [])
    if algo not in registry.ALGORITHMS or any(text.startswith(STANDING_PREFIX) for text in recorded):
        return recorded
    blocks = _read_reference_blocks(algo, record.get("preset")).values()
    sources = {key: source for block in blocks for key, source in block.sources.items()}
    corrected = []
    for text in recorded:
        if not (match := _FORMAT_1_DEPARTURE.fullmatch(text)):
            corrected.append(text.replace("the paper's domain", "the reference preset's domain"))
            continue
        key, reference = match["key"], None if match["reference"] == format_value(None) else match["reference"]
        kind, expected = _bind_sources({key: sources.get(key, Source(None))}, {key: reference})[key].get_authority()
        if match["value"] != format_value(expected):
            corrected.append(_format_departure(key, match["value"], kind, expected))
    return corrected


def _format_departure(key: str, value: Any, kind: str | None, expected: Any) -> str:
    # None selects the class's default behavior, so it cannot be attributed to a source.
    label = "default" if kind is None or expected is None else SOURCE_LABELS[kind]
    return f"{key}: {format_value(value)} ({label}: {format_value(expected)})"


def format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(format_value, value))}]"
    return "not set" if value is None else getattr(value, "__name__", str(value))
