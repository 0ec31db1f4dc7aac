"""Ornstein-Uhlenbeck action noise."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.noise import ActionNoise

from sb3_paper_algos.stateful import Stateful


class OUNoise(Stateful, ActionNoise):
    """Ornstein-Uhlenbeck noise (Lillicrap et al. 2016, section 7), with one independent process per element.

    Each call updates x to x - theta x dt + sigma sqrt(dt) N(0, 1), starting from x = 0.

    :param shape: (n_envs, *action_shape).
    :param theta: The mean reversion rate per unit of time.
    :param sigma: The scale, in scaled action units per square root of time.
    :param dt: The time increment per call. The process is stable if ``theta * dt`` is below 2.
    :param rng: A NumPy generator or a seed; None uses entropy from the operating system.
    """

    saved_fields: ClassVar = {
        "theta": "theta",
        "sigma": "sigma",
        "dt": "dt",
        "generator": "rng",
        "value": "state",
    }

    def __init__(
        self, shape: tuple[int, ...], theta: float = 0.15, sigma: float = 0.2, dt: float = 1.0, rng: Any = None
    ) -> None:
        super().__init__()
        self.theta, self.sigma, self.dt = theta, sigma, dt
        self.rng = np.random.default_rng(rng)
        self.state = np.zeros(shape)

    def __call__(self) -> np.ndarray:
        """Advance the processes by one step, and return their values as a float32 array of ``shape``."""
        increment = self.rng.normal(0, self.sigma * math.sqrt(self.dt), self.state.shape)
        self.state = self.state * (1 - self.theta * self.dt) + increment
        return self.state.astype(np.float32)

    def reset(self, indices: Iterable[int] | None = None) -> None:
        """Set processes to 0.

        :param indices: The indices of the envs to reset; None resets all.
        """
        self.state[slice(None) if indices is None else list(indices)] = 0

    def restore_state(self, state: dict[str, Any]) -> None:
        if (rng := vars(self).get("rng")) is not None:  # in place, because DDPG2016 shares this generator
            rng.bit_generator.state = state["generator"].bit_generator.state
        super().restore_state(state | {"generator": rng or state["generator"]})

    def __repr__(self) -> str:
        return f"OUNoise(theta={self.theta}, sigma={self.sigma}, dt={self.dt})"
