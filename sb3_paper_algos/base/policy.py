"""Base classes of the policies, and epsilon-greedy action selection."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import maybe_transpose
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor, NatureCNN

from sb3_paper_algos.errors import SettingError, prefix_errors
from sb3_paper_algos.exploration.greedy import select_epsilon_greedy
from sb3_paper_algos.networks.torsos import NatureTorso
from sb3_paper_algos.observations import get_batch_size
from sb3_paper_algos.optim.optimizers import RMSProp
from sb3_paper_algos.settings import check_setting_names
from sb3_paper_algos.tracing.traced_function import ExecutionMode

_EQUIVALENT_TO_ACT: set[Callable] = set()
HIGH_EPSILON = 0.5


def mark_equivalent_to_act[Method: Callable](method: Method) -> Method:
    """Declare that a policy's ``_predict`` selects the same actions as its ``act``, so ``predict`` may skip it."""
    _EQUIVALENT_TO_ACT.add(method)
    return method


class PaperPolicy(BasePolicy):
    """A policy that acts on NumPy batches, which avoids most of torch's per-call overhead."""

    _arguments: dict[str, Any]
    update_route: ExecutionMode = "auto"  # set by the algorithm; applies to acting and `predict`

    def __setattr__(self, name: str, value: Any) -> None:
        """If a replaced network was its own target network, replace the target too."""
        networks = vars(self).get("_modules", {})
        if name in networks and networks.get(f"{name}_target") is networks[name]:
            super().__setattr__(f"{name}_target", value)
        super().__setattr__(name, value)

    def _record_init_arguments(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's ``locals()``, from which ``load`` rebuilds a policy that was saved on its own."""
        self._arguments = {name: value for name, value in arguments.items() if name not in ("self", "__class__")}

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return self._arguments | {"lr_schedule": self._dummy_schedule}

    def parameters_to_vector(self) -> np.ndarray:
        """Return all parameters as one 1-D array. Unlike SB3's method, it supports channels-last weights."""
        return th.cat([parameter.detach().reshape(-1) for parameter in self.parameters()]).cpu().numpy()

    def act(self, obs: Any) -> np.ndarray:
        """Return deterministic actions in the env's range, with shape (batch_size, *action_shape).

        :param obs: A batch of observations, as ``to_batch`` returns it.
        """
        raise NotImplementedError

    def to_batch(self, observation: Any) -> tuple[Any, bool]:
        """Return ``observation`` with a batch axis and channel-first images, and whether it already had that axis."""
        space = self.observation_space
        if type(observation) is np.ndarray:
            if observation.shape == space.shape:
                return observation[None], False
            if observation.shape[1:] == space.shape:
                return observation, True
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError(
                "You have passed a tuple to predict(). Gymnasium's reset() returns (obs, info): pass obs alone."
            )

        def add_batch_axis(leaf: Any, leaf_space: spaces.Space) -> np.ndarray:
            return maybe_transpose(np.asarray(leaf), leaf_space).reshape(-1, *leaf_space.shape)  # type: ignore[misc]

        if isinstance(observation, dict):
            observation = {key: np.asarray(leaf) for key, leaf in observation.items()}
            is_batch = self.is_vectorized_observation(observation)
            return {key: add_batch_axis(observation[key], leaf) for key, leaf in space.items()}, is_batch  # type: ignore[attr-defined]
        is_batch = self.is_vectorized_observation(np.asarray(observation))
        return add_batch_axis(observation, space), is_batch

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        """Return the policy's actions for ``observation``, without exploration.

        :param observation: One observation, or a batch with a leading axis. Images may be channel-first or
            channel-last.
        :param state: Returned unchanged; the policy is not recurrent.
        :param episode_start: Unused.
        :param deterministic: Passed to ``_predict`` if that is overridden.
        :return: The actions, with a batch axis if ``observation`` has one, and ``state``.
        :raises ValueError: If ``observation`` does not match the observation space.
        """
        if getattr(self._predict, "__func__", None) not in _EQUIVALENT_TO_ACT:  # `_predict` is overridden
            return super().predict(observation, state, episode_start, deterministic)
        obs, is_batch = self.to_batch(observation)
        actions = self.act(obs)
        return actions if is_batch else actions[0, ...], state


class NetworkPolicy(PaperPolicy):
    """A policy that builds its features extractors and optimizers from SB3's keywords."""

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    default_optimizer: ClassVar[type[th.optim.Optimizer]] = RMSProp
    rmsprop_defaults: ClassVar[dict[str, Any]] = {}  # overrides of the Nature DQN's RMSProp constants

    def _init_from_arguments(self, arguments: dict[str, Any], squash_output: bool = False) -> None:
        """Call SB3's constructor with its keywords from ``arguments``, the ``locals()`` of a subclass's constructor."""
        self._record_init_arguments(arguments)
        super().__init__(
            arguments["observation_space"],
            arguments["action_space"],
            arguments["features_extractor_class"] or self.default_extractor,
            arguments["features_extractor_kwargs"],
            normalize_images=arguments["normalize_images"],
            optimizer_class=arguments["optimizer_class"] or self.default_optimizer,
            optimizer_kwargs=arguments["optimizer_kwargs"],
            squash_output=squash_output,
        )

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        with prefix_errors("features_extractor_kwargs"):
            check_setting_names(self.features_extractor_class, self.features_extractor_kwargs)
            if not self.normalize_images and issubclass(self.features_extractor_class, NatureTorso):
                self.features_extractor_kwargs = self.features_extractor_kwargs | {"normalized_image": True}
        return super().make_features_extractor()

    def _get_default_net_arch(self, fallback: list[int]) -> list[int]:
        """Return no hidden layers after a convolutional extractor, which has its own dense layer; else ``fallback``."""
        return [] if issubclass(self.features_extractor_class, NatureTorso | NatureCNN) else fallback

    def _make_optimizer(self, parameters: Any, learning_rate: float) -> th.optim.Optimizer:
        with prefix_errors("optimizer_kwargs"):
            check_setting_names(self.optimizer_class, self.optimizer_kwargs)
            if "lr" in self.optimizer_kwargs:
                raise SettingError("'lr' is not supported; set the algorithm's learning_rate instead")
            keywords = (self.rmsprop_defaults if self.optimizer_class is RMSProp else {}) | self.optimizer_kwargs
            return self.optimizer_class(parameters, lr=learning_rate, **keywords)  # type: ignore[call-arg]


class QValuePolicy(PaperPolicy):
    """A policy that is greedy with respect to its action values."""

    action_space: spaces.Discrete

    def action_values(self, obs: Any) -> np.ndarray:
        """Return Q with shape (batch_size, n_actions), without modifying the policy.

        :param obs: A batch of observations with shape (batch_size, *observation_shape), or a dict of such arrays.
        """
        raise NotImplementedError

    def act(self, obs: Any) -> np.ndarray:
        return self.indices_to_actions(self.action_values(obs).argmax(axis=1))

    def indices_to_actions(self, indices: np.ndarray) -> np.ndarray:
        """Convert zero-based ``indices`` to actions of the ``Discrete`` space, whose ``start`` may be nonzero."""
        return indices + self.action_space.start if self.action_space.start else indices

    def predict_epsilon_greedy(self, observation: Any, epsilon: float, rng: np.random.Generator) -> np.ndarray:
        """Return epsilon-greedy actions, sampled independently per observation, with ties broken at random.

        :param observation: One observation or a batch, as for ``predict``.
        :param epsilon: The probability of a uniformly random action.
        :param rng: The generator to sample from.
        """
        obs, is_batch = self.to_batch(observation)
        batch_size, n_actions = get_batch_size(obs), int(self.action_space.n)
        indices = select_epsilon_greedy(lambda: self.action_values(obs).tolist(), batch_size, n_actions, epsilon, rng)
        return self.indices_to_actions(indices) if is_batch else self.indices_to_actions(indices)[0, ...]


class EpsilonGreedyMixin:
    """Action selection for an algorithm with a :class:`QValuePolicy`. ``predict`` has its own random stream."""

    policy: Any
    generators: dict[str, np.random.Generator]
    exploration_rate: float
    n_envs: int
    _last_obs: Any

    def _get_final_epsilon(self) -> float:
        """Return the final value of the ``exploration_rate`` schedule."""
        return self.exploration_final_eps  # type: ignore[attr-defined]

    def _warn_about_exploration(self) -> None:
        if self.exploration_rate > HIGH_EPSILON >= (final := self._get_final_epsilon()):
            warnings.warn(
                f"{type(self).__name__} ended `learn` with epsilon at {self.exploration_rate:.2f}, above its final "
                f"{final:g}, so most of its actions were random. Train for longer, shorten the exploration schedule, "
                "or let `make` choose the settings.",
                stacklevel=3,
            )

    def _sample_epsilon_greedy_actions(self, epsilon: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the training actions for ``_last_obs`` and their zero-based indices, each with shape (n_envs,)."""
        policy, rng = self.policy, self.generators["exploration"]
        indices = select_epsilon_greedy(
            lambda: policy.action_values(self._last_obs).tolist(), self.n_envs, int(policy.action_space.n), epsilon, rng
        )
        return policy.indices_to_actions(indices), indices

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        """Return greedy or epsilon-greedy actions for ``observation``.

        :param observation: One observation, or a batch with a leading axis. Images may be channel-first or
            channel-last.
        :param state: Returned unchanged; the policy is not recurrent.
        :param episode_start: Unused.
        :param deterministic: True selects the first action with the maximum Q; False is epsilon-greedy at
            ``exploration_rate``.
        :return: The actions, with a batch axis if ``observation`` has one, and ``state``.
        :raises ValueError: If ``observation`` does not match the observation space.
        """
        if deterministic:
            return self.policy.predict(observation, state, episode_start, deterministic)
        return self.policy.predict_epsilon_greedy(
            observation, self.exploration_rate, self.generators["prediction"]
        ), state
