"""Attributes that a run has not changed. They are probably its configuration, so a resume reports a difference.

A difference is not an error, because an unseeded constructor may draw an attribute at random.
"""

import warnings
from typing import Any

from sb3_paper_algos.serialization import run_components
from sb3_paper_algos.serialization.baseline import get_baseline
from sb3_paper_algos.serialization.env_identity import (
    describe_attributes,
    describe_local_attributes,
    describe_worker_attributes,
)

# The values are stored with the identity under this prefix, so that `check_identity` skips them.
_PREFIX = "unchanged "
_MAX_LISTED_NAMES = 8


def get_initial_values(model: Any) -> dict[str, str]:
    """Return the descriptions of the attributes at the start of training. The first call records them."""
    baseline = get_baseline(model)
    if baseline.initial_values is None:
        baseline.initial_values = _describe_run(model, baseline.env_arguments.attributes)
    return baseline.initial_values


def _describe_run(model: Any, local_attributes: dict[str, str] | None = None) -> dict[str, str]:
    local_attributes = describe_local_attributes(model.env) if local_attributes is None else local_attributes
    model_attributes = describe_attributes(
        run_components.select_model_state(model, {}).get_attributes(), "of the model"
    )
    return local_attributes | describe_worker_attributes(model.env) | model_attributes


def find_unchanged(model: Any) -> dict[str, str]:
    initial, current = get_initial_values(model), _describe_run(model)
    return {_PREFIX + name: text for name, text in initial.items() if current.get(name) == text}


def report_differences(model: Any, identity: dict[str, str]) -> None:
    """Warn about initial values that differ from those in ``identity``. Call it after restoring its checkpoint."""
    initial = get_initial_values(model)
    stored = {
        name: identity[_PREFIX + name] for name in initial if identity.get(_PREFIX + name) not in (None, initial[name])
    }
    current = _describe_run(model) if stored else {}
    restored = {name: text for name, text in stored.items() if current.get(name) == text}
    for outcome, names in (("stored", list(restored)), ("new", [name for name in stored if name not in restored])):
        if names:
            differences = [f"{name} is {stored[name]}, not {initial[name]}" for name in names[:_MAX_LISTED_NAMES]]
            differences += [f"{len(names) - len(differences)} more differ"] * (len(names) > len(differences))
            message = f"The checkpoint may be of another configuration: its {'; '.join(differences)}"
            warnings.warn(f"{message}. The {outcome} value is used.", stacklevel=2)
    initial |= restored  # so that the next checkpoint lists them as unchanged
