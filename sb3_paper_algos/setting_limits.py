"""Upper limits on size settings. They far exceed practical values, and detect a mistyped exponent."""

import math
import numbers
import reprlib
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from sb3_paper_algos.errors import SettingError

# For a list or a mapping, the limit applies to each number in it.
SETTING_LIMITS = {
    name: limit
    for limit, names in {
        10**9: ("buffer_size", "entries_per_action", "vae_steps"),
        10**6: ("batch_size", "vae_batch_size", "held_out_states", "episodes", "eval_episodes", "interval_episodes"),
        10**5: (
            *("n_steps", "n_workers", "n_actors", "n_learners"),
            *("net_arch", "head_arch", "features_dim", "feature_size", "cnn_output_dim", "key_size"),
        ),
        10**4: (
            *("n_envs", "n_shards", "n_jobs", "num_threads"),
            *("k", "lstm_units", "convolutions", "decoder_channels", "n_quantiles", "noop_max", "screen_size"),
            *("seeds_per_trial", "recheck_seeds", "n_evaluations"),
        ),
        10**3: ("frame_stack", "stack_size", "n_stack", "frame_skip", "action_repeat", "n_critics"),
    }.items()
    for name in names
}
MAX_LAYERS = 1000
MAX_ELEMENTS = 10**9  # in the weights of a list of layers, and in each of LIMITED_PRODUCTS
LIMITED_PRODUCTS = (
    ("batch_size", "n_steps"),
    ("n_envs", "n_steps"),
    ("stack_size", "screen_size"),
    ("action_repeat", "screen_size"),
)
_NESTED_SETTINGS = ("policy_kwargs", "features_extractor_kwargs", "replay_buffer_kwargs")
_KERNEL_AREAS = {"net_arch": 1, "head_arch": 1, "decoder_channels": 16}  # weights between two units or channels


def _format_setting(name: str, value: Any) -> str:
    return (
        f"{name}={value:,.0f}" if isinstance(value, int | float) and value < 2**53 else f"{name}={reprlib.repr(value)}"
    )


def _iterate_numbers(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_numbers(item)
    elif isinstance(value, numbers.Real):
        yield value


def _count_weights(name: str, layers: Any) -> int:
    """Count the weights between consecutive layers, assuming an input of size 1."""
    if name == "convolutions":
        shapes = [(1, 1), *(shape for layer in layers if len(shape := list(_iterate_numbers(layer))) >= 2)]
        return sum(previous[0] * current[0] * current[1] ** 2 for previous, current in pairwise(shapes))
    return _KERNEL_AREAS[name] * sum(previous * current for previous, current in pairwise(_iterate_numbers(layers)))


def _check_layers(name: str, layers: Any) -> None:
    if isinstance(layers, Mapping):
        for network in layers.values():
            _check_layers(name, network)
    elif isinstance(layers, list | tuple):
        if len(layers) > MAX_LAYERS:
            raise SettingError(f"{name} has {len(layers):,} layers, above the limit of {MAX_LAYERS:,}")
        if (count := _count_weights(name, layers)) > MAX_ELEMENTS:
            raise SettingError(
                f"{_format_setting(name, layers)} has {count:,} weights, above the limit of {MAX_ELEMENTS:,}"
            )


def check_setting_size(name: str, value: Any) -> None:
    """Reject a setting that is above its limit, or a mapping such as ``policy_kwargs`` that contains one."""
    if name in _NESTED_SETTINGS and isinstance(value, Mapping):
        check_setting_sizes(value)
    elif name in SETTING_LIMITS:
        if any(number > SETTING_LIMITS[name] for number in _iterate_numbers(value)):
            raise SettingError(f"{_format_setting(name, value)} is above the limit of {SETTING_LIMITS[name]:,}")
        if name in (*_KERNEL_AREAS, "convolutions"):
            _check_layers(name, value)


def _count_elements(name: str, value: Any) -> int:
    is_square_side = name == "screen_size" and isinstance(value, numbers.Real)
    return math.prod(_iterate_numbers([value, value] if is_square_side else value))


def check_setting_sizes(settings: Mapping[str, Any]) -> None:
    """Apply ``check_setting_size`` to each of one constructor's settings, and check ``LIMITED_PRODUCTS``."""
    for name, value in settings.items():
        check_setting_size(name, value)
    for names in LIMITED_PRODUCTS:
        if (count := math.prod(_count_elements(name, settings.get(name)) for name in names)) > MAX_ELEMENTS:
            factors = " with ".join(_format_setting(name, settings[name]) for name in names)
            raise SettingError(f"{factors} gives {count:,.0f} elements, above the limit of {MAX_ELEMENTS:,}")
