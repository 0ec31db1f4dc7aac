"""The policies of the asynchronous methods, whose default optimizer is the paper's shared RMSProp."""

import itertools
import math
from bisect import bisect
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor
from torch import nn

from sb3_paper_algos.algorithms.asynchronous.networks import (
    LSTM_STATE_KEY,
    PolicyValueNetwork,
    Trunk,
    compute_mean_and_variance,
)
from sb3_paper_algos.algorithms.dqn.policies import DQNPolicy
from sb3_paper_algos.base.policy import NetworkPolicy, mark_equivalent_to_act
from sb3_paper_algos.networks.torsos import Torso2013
from sb3_paper_algos.observations import get_batch_size, map_obs
from sb3_paper_algos.optim.optimizers import RMSProp
from sb3_paper_algos.settings import NonNegativeInt, PositiveInt
from sb3_paper_algos.tracing.inference import Inference
from sb3_paper_algos.tracing.module_modes import set_module_mode
from sb3_paper_algos.tracing.traceable import traceable

SHARED_RMSPROP_DEFAULTS = {"alpha": 0.99, "eps": 0.1, "centered": False}


class QPolicy(DQNPolicy):
    rmsprop_defaults = SHARED_RMSPROP_DEFAULTS


class QCnnPolicy(QPolicy):
    default_extractor = Torso2013


class QMultiInputPolicy(QPolicy):
    default_extractor = CombinedExtractor


class A3CPolicy(NetworkPolicy):
    """A softmax policy for discrete actions, and a Gaussian one for continuous actions.

    :param net_arch: The widths of the dense layers after the features extractor. The default is none after a
        convolutional extractor, [200] for continuous actions, and otherwise [64, 64].
    :param share_features_extractor: Whether the policy and the value share all layers except their heads. The default
        is True for discrete actions.
    :param lstm_units: The hidden size of an LSTM after the last dense layer; 0 for none.

    The other parameters are those of SB3's ``ActorCriticPolicy``.
    """

    rmsprop_defaults = SHARED_RMSPROP_DEFAULTS
    action_space: Any

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: Any,
        lr_schedule: Any,
        net_arch: list[PositiveInt] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] = RMSProp,
        optimizer_kwargs: dict[str, Any] | None = None,
        share_features_extractor: bool | None = None,
        lstm_units: NonNegativeInt = 0,
    ) -> None:
        self._init_from_arguments(locals())
        self.is_discrete = isinstance(action_space, spaces.Discrete)
        if net_arch is None:
            net_arch = self._get_default_net_arch([64, 64] if self.is_discrete else [200])
        self.net_arch, self.activation_fn = net_arch, activation_fn
        is_shared = self.is_discrete if share_features_extractor is None else share_features_extractor
        layer_settings = normalize_images, net_arch, activation_fn, lstm_units
        trunks = [
            Trunk(observation_space, action_space, self.make_features_extractor(), *layer_settings)
            for _ in range(1 if is_shared else 2)
        ]
        self._output_count = spaces.flatdim(action_space) * (1 if self.is_discrete else 2)
        self.network = PolicyValueNetwork(trunks, self._output_count)
        self.optimizer = self._make_optimizer(self.network.parameters(), lr_schedule(1))
        self.inference = Inference(self, "_compute_step")

    @traceable()
    def _compute_step(self, inputs: Any) -> th.Tensor:
        """Return one row per env: the policy head's outputs, followed by the new LSTM state."""
        with set_module_mode(self.network, training=False):
            if not self.network.lstm_state_size:
                return self.network(inputs, None, is_acting=True)[0]
            outputs, lstm_states = self.network(inputs.get("", inputs), inputs[LSTM_STATE_KEY], is_acting=True)
        return th.cat([outputs, *lstm_states], dim=1)

    def select_actions(
        self, obs: Any, lstm_state: np.ndarray, rng: np.random.Generator | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return action indices or unclipped actions, and the new LSTM state. ``rng=None`` is deterministic."""
        if lstm_state.size:
            obs = (obs if isinstance(obs, dict) else {"": obs}) | {LSTM_STATE_KEY: lstm_state}
        rows = self.inference(obs, self.update_route)
        outputs, lstm_state = rows[:, : self._output_count], rows[:, self._output_count :]
        if self.is_discrete:
            if rng is None:
                return outputs.argmax(axis=1), lstm_state
            return np.array([_sample_categorical(logits, rng) for logits in outputs.tolist()]), lstm_state
        mean, variance = (tensor.numpy() for tensor in compute_mean_and_variance(th.from_numpy(outputs)))
        actions = mean if rng is None else mean + np.sqrt(variance) * rng.standard_normal(mean.shape, np.float32)
        return actions, lstm_state

    def to_env_actions(self, actions: np.ndarray) -> np.ndarray:
        space = self.action_space
        if self.is_discrete:
            return actions + space.start
        return np.minimum(np.maximum(actions.reshape(-1, *space.shape), space.low), space.high)

    def sample_actions(
        self, observation: Any, state: Any, episode_start: Any, rng: np.random.Generator | None
    ) -> tuple[np.ndarray, Any]:
        """``predict`` with the caller's generator. As in sb3-contrib, ``state`` carries the LSTM state."""
        obs, is_vectorized = self.to_batch(observation)
        lstm_state = np.zeros((get_batch_size(obs), self.network.lstm_state_size), np.float32)
        if state is not None and lstm_state.size:
            lstm_state[:] = state[0]
            lstm_state[np.asarray(False if episode_start is None else episode_start, bool).reshape(-1).nonzero()] = 0
        actions, lstm_state = self.select_actions(obs, lstm_state, rng)
        actions = self.to_env_actions(actions)
        return actions if is_vectorized else actions[0, ...], (lstm_state,) if lstm_state.size else state

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        rng = None if deterministic else np.random.default_rng(np.random.randint(2**31))
        return self.sample_actions(observation, state, episode_start, rng)

    @mark_equivalent_to_act
    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        obs = map_obs(observation, lambda tensor: tensor.cpu().numpy())
        return th.as_tensor(self.predict(obs, deterministic=deterministic)[0])


def _sample_categorical(logits: list[float], rng: np.random.Generator) -> int:
    max_logit = max(logits)
    cumulative = list(itertools.accumulate([math.exp(logit - max_logit) for logit in logits]))
    return min(bisect(cumulative, rng.random() * cumulative[-1]), len(logits) - 1)


class A3CCnnPolicy(A3CPolicy):
    default_extractor = Torso2013


class A3CMultiInputPolicy(A3CPolicy):
    default_extractor = CombinedExtractor
