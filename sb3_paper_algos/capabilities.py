"""The interface that runners, callbacks and serialization use on any model, including SB3's own algorithms."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm


class Capabilities:
    """Declarations and hooks that every algorithm of this package inherits. The defaults describe SB3's algorithms."""

    # The supported action space types. Empty if the algorithm does not declare them.
    action_spaces: ClassVar[tuple[type[spaces.Space], ...]] = ()
    # Setting -> the settings that would take precedence over it, which are removed from a preset or a saved model.
    conflicting_settings: ClassVar[dict[str, tuple[str, ...]]] = {}

    @property
    def uses_worker_processes(self) -> bool:
        """Whether ``learn`` runs workers in other processes."""
        return False

    def get_generators(self) -> dict[str, np.random.Generator]:
        """Return the model's own dict of random generators, keyed by stream name."""
        return {}

    def check_memory(self, total_timesteps: int) -> None:
        """Raise ``InputError`` if the data of ``total_timesteps`` more env steps exceeds the available memory."""

    def precheck_memory(self, total_timesteps: int) -> None:
        """Call ``check_memory`` now instead of in ``learn``, when a loaded checkpoint may occupy that memory."""

    def count_table_entries(self, total_timesteps: int) -> int:
        """Return an upper bound on the episodic memory entries after ``total_timesteps`` env steps."""
        return 0

    def enter_learn_scope(self, context: AbstractContextManager) -> None:
        """Enter ``context`` until the current ``learn`` call returns or raises. The default does not enter it."""

    def set_checkpoint_directory(self, directory: Path | None) -> None:
        """Set the absolute path under which workers keep their checkpoints; None disables them."""

    def checkpoint_workers(self) -> None:
        """Make the workers write their own state under the checkpoint directory."""

    def _on_env_reset(self) -> None:
        """Called before the envs are reset, possibly in the middle of an episode."""


def get_capabilities(model: Any) -> Capabilities:
    """Return ``model`` itself if it declares its capabilities, and otherwise the defaults."""
    return model if isinstance(model, Capabilities) else Capabilities()


def get_class_capabilities(cls: type) -> type[Capabilities]:
    """Return the algorithm class ``cls`` itself if it declares its capabilities, and otherwise the defaults."""
    return cls if issubclass(cls, Capabilities) else Capabilities


def restart_episodes(model: Any) -> None:
    """Reset the training envs of ``model``, so that training continues with new episodes."""
    get_capabilities(model)._on_env_reset()
    model._last_obs, model._last_episode_starts = model.env.reset(), np.ones(model.n_envs, bool)
    if (normalizer := model.get_vec_normalize_env()) is not None:
        model._last_original_obs = normalizer.get_original_obs()


def set_start_step(model: Any, step: int) -> None:
    """Make the current ``learn`` call of ``model`` continue from ``step``, as if it had started there."""
    model.num_timesteps = model._num_timesteps_at_start = step


def get_replay_buffer(model: Any) -> Any:
    """Return the replay buffer of ``model``, or None if it has none."""
    return model.replay_buffer if isinstance(model, OffPolicyAlgorithm) else None
