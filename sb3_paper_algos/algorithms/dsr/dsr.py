"""Deep Successor RL (Kulkarni et al. 2016). docs/dsr.md lists the source of each default."""

import math
from collections import Counter
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy

from sb3_paper_algos.algorithms.dsr.policies import DSRCnnPolicy, DSRMultiInputPolicy, DSRPolicy
from sb3_paper_algos.base.off_policy import TrainFrequency
from sb3_paper_algos.base.q_learning import QLearningMixin
from sb3_paper_algos.base.replay_algorithm import GradientSteps, ReplayAlgorithm
from sb3_paper_algos.base.setting_descriptors import validated_option
from sb3_paper_algos.equations.successor import (
    gather_successor_features,
    reward_phase_losses,
    successor_target,
    successor_values,
)
from sb3_paper_algos.equations.td import summed_td_loss
from sb3_paper_algos.errors import InputError
from sb3_paper_algos.exploration.schedules import compute_linear_decay, has_crossed_multiple
from sb3_paper_algos.observations import Obs, get_obs_leaves, map_obs
from sb3_paper_algos.optim.gradient_step import apply_gradient_step
from sb3_paper_algos.replay.buffer import Transitions
from sb3_paper_algos.replay.stores import OBS
from sb3_paper_algos.settings import (
    LearningRate,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Seed,
    UnitFloat,
    checked,
    validate_arguments,
)
from sb3_paper_algos.tracing.inference import to_tensors
from sb3_paper_algos.tracing.live_values import bind_live_scalar
from sb3_paper_algos.tracing.module_modes import set_module_mode
from sb3_paper_algos.tracing.traceable import traceable
from sb3_paper_algos.tracing.traced_function import EagerCallback, ExecutionMode

REFIT_RIDGE = 1e-4  # keeps w unchanged along directions that the new features do not span


class DSR(QLearningMixin, ReplayAlgorithm):
    """Deep Successor Reinforcement Learning (Kulkarni et al. 2016).

    Q(s, a) = m(s, a) . w, where the successor map m is the discounted sum of future features and w maps features to
    rewards. The map includes the current state, so Q equals R(s) + gamma times the usual Q, with the same argmax. Env
    steps are summed over all envs unless stated otherwise.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a subclass of one of ``policy_aliases``.
    :param env: A Gymnasium env, an SB3 ``VecEnv`` or an env id, with ``Discrete`` actions.
    :param learning_rate: The learning rate, or a function of the remaining progress, which falls from 1 to 0.
    :param buffer_size: The replay buffer's capacity in transitions, summed over all envs.
    :param learning_starts: Env steps of uniformly random actions before the successor updates and the epsilon decay
        start.
    :param batch_size: Transitions per update.
    :param gamma: The discount factor per env step.
    :param train_freq: Steps per env between ``train`` calls, or a tuple such as ``(2, "episode")``.
    :param gradient_steps: Updates per ``train`` call; -1 makes one per collected transition.
    :param target_update_interval: Env steps between two copies of the online network to the target network.
    :param exploration_initial_eps: The initial probability of a random action.
    :param exploration_final_eps: The final probability of a random action.
    :param exploration_steps: Env steps over which epsilon decays linearly.
    :param reward_interval_steps: Env steps between reward phases, which train the features, the decoder and w.
    :param reward_updates: Updates in the first reward phase.
    :param reward_updates_decay: The factor by which the update count shrinks from one reward phase to the next.
    :param rewarded_share: The probability that a sample of the reward phase is drawn from the transitions with r > 0.
    :param successor_policy: The policy whose future features the map predicts. "random" also acts at random, and is
        required by ``subgoals``.
    :param update_route: "auto" traces updates and acting unless they call user code, "recorded" traces user code too,
        and "eager" traces nothing.
    :param stats_window_size: Episodes in the logged mean return and length.
    :param tensorboard_log: The TensorBoard log directory; None disables it.
    :param policy_kwargs: Keywords for the policy; see :class:`DSRPolicy`.
    :param verbose: 0 prints nothing, 1 prints training logs, 2 adds debug messages.
    :param seed: The seed of the model, the envs and the global generators; None does not seed them.
    :param device: The torch device; "auto" selects CUDA if it is available.
    :param _init_setup_model: Whether to build the networks now. Only ``load`` passes False.
    :raises SettingError: If a setting is unknown, out of range, or conflicts with another.
    :raises SpaceError: If the env's spaces are not supported.
    """

    stored_name = "DSR"
    saved_fields: ClassVar = {"reward_phase_count": "_reward_phase_count"}
    transient_attributes = ("_refit_state",)
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": DSRPolicy,
        "CnnPolicy": DSRCnnPolicy,
        "MultiInputPolicy": DSRMultiInputPolicy,
    }
    policy: DSRPolicy
    successor_policy = validated_option()
    _refit_state: Any = None  # during `refit_reward`: the initial w, and both sides of the normal equations

    @checked
    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: LearningRate = 2.5e-4,
        buffer_size: PositiveInt = 1_000_000,
        learning_starts: NonNegativeInt = 5000,
        batch_size: PositiveInt = 64,
        gamma: UnitFloat = 0.99,
        train_freq: TrainFrequency = 4,
        gradient_steps: GradientSteps = 1,
        target_update_interval: PositiveInt = 5000,
        exploration_initial_eps: UnitFloat = 1.0,
        exploration_final_eps: UnitFloat = 0.1,
        exploration_steps: NonNegativeInt = 100_000,
        reward_interval_steps: PositiveInt = 3000,
        reward_updates: NonNegativeInt = 6000,
        reward_updates_decay: UnitFloat = 0.5,
        rewarded_share: UnitFloat = 0.2,
        successor_policy: Literal["greedy", "random"] = "greedy",
        update_route: ExecutionMode = "auto",
        stats_window_size: PositiveInt = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: NonNegativeInt = 0,
        seed: Seed | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self._init_from_arguments(locals())
        self.target_update_interval, self.exploration_steps = target_update_interval, exploration_steps
        self.exploration_initial_eps, self.exploration_final_eps = exploration_initial_eps, exploration_final_eps
        self.reward_interval_steps, self.reward_updates = reward_interval_steps, reward_updates
        self.reward_updates_decay, self.rewarded_share = reward_updates_decay, rewarded_share
        self.successor_policy, self.update_route = successor_policy, update_route
        self._reward_phase_count = 0
        if _init_setup_model:
            self._setup_model()

    def _setup_policy(self) -> None:
        self._build_policy()

    @property
    def exploration_rate(self) -> float:  # type: ignore[override]
        """The probability of a random action at the current step."""
        if self.successor_policy == "random":
            return 1.0
        initial, final = self.exploration_initial_eps, self.exploration_final_eps
        return compute_linear_decay(self.num_timesteps, initial, final, self.learning_starts, self.exploration_steps)

    def _get_final_epsilon(self) -> float:
        return 1.0 if self.successor_policy == "random" else self.exploration_final_eps

    def _on_step(self) -> None:
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        if self._refit_state is None:
            if has_crossed_multiple(self.num_timesteps, self.n_envs, self.reward_interval_steps):
                self._run_reward_phase()
            if has_crossed_multiple(self.num_timesteps, self.n_envs, self.target_update_interval):
                self.q_net_target.load_state_dict(self.q_net.state_dict())

    # The successor phase

    @traceable(live=["gamma"])
    def _update(self, batch: Transitions, run_eagerly: EagerCallback) -> dict[str, th.Tensor]:
        target_network, gamma = self.q_net_target, bind_live_scalar(lambda: self.gamma, self.device)
        with th.no_grad():
            next_features = target_network.compute_features(batch.next_obs)
            next_maps = target_network.heads(next_features)
            if self.successor_policy == "random":
                next_map = next_maps.mean(dim=1)
            else:
                next_map = gather_successor_features(
                    next_maps, successor_values(next_maps, target_network.reward.weight[0]).argmax(dim=1)
                )
            target = successor_target(
                target_network.compute_features(batch.obs), next_features, next_map, batch.discount, gamma
            )
            features = self.q_net.compute_features(batch.obs)  # a gradient from this loss would collapse them
        loss = summed_td_loss(
            gather_successor_features(self.q_net.heads(features), batch.action.long()), target, "huber"
        )
        apply_gradient_step(loss, self.policy.optimizer, run_eagerly)
        return {"loss": loss / len(target)}

    def _set_learning_rates(self) -> None:
        for optimizer in (self.policy.reward_optimizer, self.policy.optimizer):
            self._set_learning_rate("learning_rate", optimizer, self.lr_schedule)

    # The reward phase

    @traceable()
    def _update_rewards(self, batch: Transitions, run_eagerly: EagerCallback) -> dict[str, th.Tensor]:
        with set_module_mode(self.q_net, training=True):
            features = self.q_net.compute_features(batch.next_obs)
        obs, decoder = self.policy.compute_decoder_target(batch.next_obs), self.policy.decoder
        predicted_reward = self.q_net.reward(features).view(-1)
        reconstruction = obs if decoder is None else decoder(features)
        reward_loss, decoder_loss = reward_phase_losses(predicted_reward, batch.reward, reconstruction, obs)
        apply_gradient_step(reward_loss + decoder_loss, self.policy.reward_optimizer, run_eagerly)
        return {"reward_loss": reward_loss / len(obs), "decoder_loss": decoder_loss / len(obs), "features": features}

    def _run_reward_phase(self) -> None:
        replay, rng = self.replay_buffer, self.generators["replay"]
        update_count = int(self.reward_updates * self.reward_updates_decay**self._reward_phase_count)
        self._reward_phase_count += 1
        if not update_count:
            return
        self._set_learning_rates()
        rewarded_indices = np.flatnonzero(replay.rewards[: replay.size()] > 0)
        for _ in range(update_count):
            indices = replay.sample_indices(self.batch_size, rng)
            rewarded_count = rng.binomial(self.batch_size, self.rewarded_share) if len(rewarded_indices) else 0
            indices[:rewarded_count] = rewarded_indices[
                rng.integers(max(len(rewarded_indices), 1), size=rewarded_count)
            ]
            results = dict(
                self._run_update("_update_rewards", replay.gather_transitions(indices, self._replay_normalizer))
            )
        self.logger.record("train/feature_spread", results.pop("features").std(dim=0, correction=0).mean().item())
        for name, loss in results.items():
            if not math.isfinite(loss.item()):
                raise self._make_divergence_error(f"{name}={loss.item()} in the reward phase")
            self.logger.record(f"train/{name}", loss.item())

    # Uses of the factorization Q = m . w

    @th.no_grad()
    def features(self, observation: Any) -> np.ndarray:
        """Compute the features phi(s).

        :param observation: One observation, or a batch with a leading axis.
        :return: Shape (feature_size,), or (batch_size, feature_size) for a batch.
        """
        obs, is_batch = self.policy.to_batch(observation)
        with set_module_mode(self.q_net, training=False):
            features = self.q_net.compute_features(to_tensors(map_obs(obs, np.array), self.device)).cpu().numpy()
        return features if is_batch else features[0]

    @th.no_grad()
    def successor_map(self, observation: Any) -> np.ndarray:
        """Compute the successor map m(s, a) for every action.

        :param observation: One observation, or a batch with a leading axis.
        :return: Shape (n_actions, feature_size), or (batch_size, n_actions, feature_size) for a batch.
        """
        features = th.as_tensor(self.features(observation), device=self.device)
        maps = self.q_net.heads(th.atleast_2d(features)).cpu().numpy()
        return maps if features.ndim == 2 else maps[0]

    @property
    def reward_weights(self) -> np.ndarray:
        """A copy of w, with shape (feature_size,)."""
        return self.q_net.reward.weight.detach().cpu().numpy()[0].copy()

    def refit_reward(self, total_timesteps: int, callback: Any = None) -> Self:
        """Collect steps in an env whose rewards have changed, and fit w by least squares after every episode.

        The features and the successor map stay fixed, so the new values are those of the previous policy; call
        ``learn`` if the optimal policy has changed. The replay buffer is cleared first, because its rewards are stale.

        :param total_timesteps: Env steps to collect.
        :param callback: A callback, as for ``learn``.
        :return: The model itself.
        """
        feature_size, gradient_steps = self.q_net.feature_size, self.gradient_steps
        if self.replay_buffer is not None:
            self.replay_buffer.reset()
        self._last_obs, self.gradient_steps = None, 0
        self._refit_state = self.reward_weights, REFIT_RIDGE * np.eye(feature_size), np.zeros(feature_size)
        try:
            return self.learn(total_timesteps, callback, reset_num_timesteps=False)
        finally:
            self._refit_state, self.gradient_steps = None, gradient_steps

    def _remember(
        self, obs: Obs, next_obs: Obs, actions: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: list[dict]
    ) -> None:
        super()._remember(obs, next_obs, actions, rewards, dones, infos)
        if self._refit_state is None:
            return
        if (normalizer := self._replay_normalizer) is not None:
            next_obs, rewards = normalizer.normalize_obs(next_obs), normalizer.normalize_reward(rewards)
        initial_weights, gram_matrix, residual_products = self._refit_state
        features = self.features(next_obs).astype(float)
        gram_matrix += features.T @ features
        residual_products += features.T @ (rewards - features @ initial_weights)
        if dones.any() or self.num_timesteps >= self._total_timesteps:
            weights = th.as_tensor(initial_weights + np.linalg.solve(gram_matrix, residual_products))
            for network in (self.q_net, self.q_net_target):
                network.reward.weight.detach()[0].copy_(weights)
            self._n_updates += 1

    @validate_arguments
    def subgoals(
        self: Any,
        samples: PositiveInt = 500,
        repeats: PositiveInt = 10,
        sharpness: PositiveFloat = 10.0,
        max_ncut: PositiveFloat = 0.14,
        min_share: UnitFloat = 0.2,
        seed: Seed = 0,
    ) -> list[tuple[Any, int]]:
        """Find bottleneck states by recursive normalized cuts of the successor maps, averaged over the actions.

        :param samples: States sampled from the replay buffer in each repetition.
        :param repeats: The number of repetitions.
        :param sharpness: c in the affinity exp(-c d), where d is the distance between two maps divided by the median
            one.
        :param max_ncut: The maximum Ncut value of an accepted cut.
        :param min_share: The minimum fraction of ``samples`` on each side of a cut.
        :param seed: The seed for sampling the states.
        :return: Pairs of an observation and the number of cuts that selected it, most frequent first.
        :raises InputError: If ``successor_policy`` is not "random", or the replay buffer is empty.
        """
        from sb3_paper_algos.algorithms.dsr.subgoals import find_cut_candidates

        if self.successor_policy != "random" or self.replay_buffer is None or not self.replay_buffer.size():
            raise InputError(
                "subgoals needs a model trained with successor_policy='random' and a nonempty replay buffer, got "
                f"successor_policy={self.successor_policy!r}"
            )
        rng, replay, normalizer = np.random.default_rng(seed), self.replay_buffer, self._replay_normalizer
        votes: Counter[bytes] = Counter()
        candidates = {}
        for _ in range(repeats):
            obs = replay.get_observations(replay.sample_indices(samples, rng), OBS)
            maps = self.successor_map(obs if normalizer is None else normalizer.normalize_obs(obs)).mean(axis=1)
            for index in find_cut_candidates(maps, sharpness, max_ncut, min_share):
                candidate = map_obs(obs, lambda leaf, index=index: leaf[index].copy())  # type: ignore[misc]
                obs_bytes = b"".join(leaf.tobytes() for leaf in get_obs_leaves(candidate))
                candidates[obs_bytes] = candidate
                votes[obs_bytes] += 1
        return [(candidates[obs_bytes], count) for obs_bytes, count in votes.most_common()]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "policy.reward_optimizer"], []
