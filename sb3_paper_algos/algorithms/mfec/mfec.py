"""Model-Free Episodic Control (Blundell et al. 2016, Algorithm 1)."""

import math
import warnings
from collections import defaultdict
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.vec_env import VecEnv

from sb3_paper_algos.algorithms.mfec.policies import (
    TABLE_LOCK,
    EmbeddingName,
    EncodedState,
    Eviction,
    MFECPolicy,
    Underfull,
)
from sb3_paper_algos.algorithms.mfec.pretraining import VAEPretrainer
from sb3_paper_algos.algorithms.mfec.vae import VAE
from sb3_paper_algos.base.normalizer_checks import find_moving_normalizer
from sb3_paper_algos.base.off_policy import CollectingAlgorithm
from sb3_paper_algos.base.policy import EpsilonGreedyMixin
from sb3_paper_algos.base.setting_descriptors import fixed_setting
from sb3_paper_algos.envs.vec_env import get_env_attribute
from sb3_paper_algos.equations.returns import discounted_returns
from sb3_paper_algos.errors import InputError, SettingError
from sb3_paper_algos.exploration.greedy import select_epsilon_greedy
from sb3_paper_algos.exploration.schedules import compute_linear_decay
from sb3_paper_algos.observations import Obs
from sb3_paper_algos.serialization.archive import Archive, PathOrStream, read_archive, write_archive
from sb3_paper_algos.settings import NonNegativeInt, PositiveFloat, PositiveInt, Seed, UnitFloat, checked
from sb3_paper_algos.system_resources import check_memory

_POLICY_SETTINGS = ("k", "entries_per_action", "eviction", "underfull", "exact_search_entries", "embedding", "key_size")
EpisodeStep = tuple[int, np.ndarray, int, float]  # digest, key, action, reward


class MFEC(EpsilonGreedyMixin, CollectingAlgorithm):
    """Model-Free Episodic Control (Blundell et al. 2016), for discrete actions.

    The value of an action is the highest return observed after it in this state or, for a state that is not stored, the
    mean over the ``k`` nearest stored states. An episode is written to the tables when it terminates or is truncated.
    An episode that is unfinished when ``learn`` returns continues in the next call, unless that call resets the env.

    :param policy: "MlpPolicy", "CnnPolicy" or "MultiInputPolicy", which are equivalent, or an ``MFECPolicy`` subclass.
    :param env: A Gymnasium env, a ``VecEnv`` or an env id. None is valid only when loading.
    :param k: Number of nearest neighbors averaged for a state that is not stored. At most ``entries_per_action``.
    :param gamma: Discount factor per step.
    :param exploration_final_eps: Probability of a random action after ``exploration_steps``.
    :param exploration_initial_eps: Probability of a random action at step 0. It has no effect if ``exploration_steps``
        is 0.
    :param exploration_steps: Number of env steps over which epsilon decays linearly. At 0, as in the paper, it is
        constant.
    :param entries_per_action: Capacity of each action's table, in entries.
    :param eviction: Whether a full table evicts its least recently "used" or its least recently "updated" entry.
    :param underfull: The value of an unknown state while a table has fewer than ``k`` entries. "optimistic" is
        infinity, and "mean" is the mean of the entries, or 0 in an empty table.
    :param exact_search_entries: Table size, in entries, from which the search is approximate. None keeps it exact.
    :param embedding: The map from observations to keys: "projection", "identity", "vae" or "auto". "auto" selects the
        identity for observations of up to ``key_size`` elements, and the random projection otherwise.
    :param key_size: Number of float32 elements in a key of the projection or the VAE. The VAE needs an even number.
    :param vae_steps: Number of env steps with random actions that provide the VAE's training data. They count toward
        ``total_timesteps``.
    :param vae_updates: Number of gradient steps on the VAE, all made before the tables are used.
    :param vae_batch_size: Number of observations per gradient step on the VAE.
    :param vae_learning_rate: Learning rate of the VAE's RMSProp optimizer.
    :param vae_weights: Path of a file from ``save_vae`` or of a saved model. Its VAE is used without pretraining.
    :param stats_window_size: Number of episodes averaged in the logged episode statistics.
    :param tensorboard_log: Directory for TensorBoard logs. None disables them.
    :param policy_kwargs: Further keywords of ``MFECPolicy``, such as ``features_extractor_class``.
    :param verbose: 0 prints nothing, and 1 or more prints the logs and the VAE's progress bar.
    :param seed: Seed of the random generators and of the env.
    :param device: The torch device of a network embedding. The tables are always in CPU memory.
    :param _init_setup_model: Whether to build the policy in the constructor. ``load`` passes False.
    :raises InputError: If a setting is invalid, or if ``env`` normalizes with running statistics that are not frozen.
    """

    stored_name = "MFEC"
    saved_fields: ClassVar = {
        "vae_is_fitted": "vae_is_fitted",
        "exact_match_count": "_exact_match_count",
        "action_count": "_action_count",
        "open_episodes": "_episodes",
        "neighbor_caches": "_neighbor_cache_states",
        "vae_pretraining": "_pretraining_state",
    }
    transient_attributes = ("_states", "_pretraining")
    initial_settings = ("vae_weights",)
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict.fromkeys(
        ("MultiInputPolicy", "CnnPolicy", "MlpPolicy"), MFECPolicy
    )
    action_spaces = (spaces.Discrete,)
    random_streams = ("exploration", "prediction", "vae")
    checkpoint_only = ("_episodes", "_neighbor_cache_states", "_pretraining_state")
    policy: MFECPolicy
    k, entries_per_action, eviction, underfull, exact_search_entries = (fixed_setting() for _ in range(5))
    embedding, key_size, vae_steps, vae_batch_size, vae_learning_rate = (fixed_setting() for _ in range(5))

    @checked
    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        k: PositiveInt = 11,
        gamma: UnitFloat = 1.0,
        exploration_final_eps: UnitFloat = 0.005,
        exploration_initial_eps: UnitFloat = 1.0,
        exploration_steps: NonNegativeInt = 0,
        entries_per_action: PositiveInt = 1_000_000,
        eviction: Eviction = "used",
        underfull: Underfull = "optimistic",
        exact_search_entries: PositiveInt | None = 2048,
        embedding: EmbeddingName = "auto",
        key_size: PositiveInt = 64,
        vae_steps: PositiveInt = 250_000,
        vae_updates: PositiveInt = 400_000,
        vae_batch_size: PositiveInt = 100,
        vae_learning_rate: PositiveFloat = 1e-5,
        vae_weights: str | None = None,
        stats_window_size: PositiveInt = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: NonNegativeInt = 0,
        seed: Seed | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self._init_from_arguments(locals(), learning_rate=0.0, learning_starts=0, gradient_steps=0)
        self.k, self.entries_per_action, self.eviction, self.underfull = k, entries_per_action, eviction, underfull
        self.exploration_initial_eps, self.exploration_final_eps = exploration_initial_eps, exploration_final_eps
        self.exploration_steps = exploration_steps
        self.exact_search_entries, self.embedding, self.key_size = exact_search_entries, embedding, key_size
        self.vae_steps, self.vae_updates, self.vae_batch_size = vae_steps, vae_updates, vae_batch_size
        self.vae_learning_rate, self.vae_weights = vae_learning_rate, vae_weights
        self.vae_is_fitted = vae_weights is not None
        self._exact_match_count = self._action_count = 0  # since the last log
        if _init_setup_model:
            self._setup_model()
            if vae_weights is not None:
                self._load_vae(vae_weights)

    def count_table_entries(self, total_timesteps: int) -> int:
        """Return an upper bound on the number of entries in all tables.

        :param total_timesteps: Length of the run in env steps.
        """
        return min(total_timesteps, self.entries_per_action * int(self.policy.action_space.n))

    def _setup_model(self) -> None:
        if self.k > self.entries_per_action:
            raise SettingError(f"k={self.k} cannot exceed entries_per_action={self.entries_per_action}")
        self._setup_lr_schedule()
        self._convert_train_freq()
        self.set_random_seed(self.seed)
        self._check_env()
        self._build_policy(**{name: getattr(self, name) for name in _POLICY_SETTINGS})
        self._episodes: list[list[EpisodeStep]] = [[] for _ in range(self.n_envs)]
        self._states: list[EncodedState] = []
        self._pretraining = self._create_pretraining() if self.embedding == "vae" and not self.vae_is_fitted else None

    def _create_pretraining(self) -> VAEPretrainer:
        return VAEPretrainer(
            self._get_vae(), self.vae_steps, self.vae_updates, self.vae_batch_size, self.vae_learning_rate
        )

    def _check_env(self) -> None:
        if name := find_moving_normalizer(self.env):
            raise SettingError(
                f"MFEC cannot learn under a {name} that updates its statistics: revisited states would not match. "
                "Remove it, or freeze it with training=False (update_running_mean=False in Gymnasium)"
            )
        if self.env is not None and _has_sticky_actions(self.env):
            warnings.warn("Sticky actions make MFEC overestimate: it stores each state's maximum return.", stacklevel=4)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Replace the training env.

        :param env: An env with the same spaces and the same number of parallel envs.
        :param force_reset: Whether the next ``learn`` resets the env, which discards unfinished episodes.
        :raises InputError: If ``env`` normalizes with running statistics that are not frozen.
        """
        super().set_env(env, force_reset)
        self._check_env()

    @property
    def exploration_rate(self) -> float:  # type: ignore[override]
        """The probability of a random action at the current ``num_timesteps``."""
        initial, final = self.exploration_initial_eps, self.exploration_final_eps
        return compute_linear_decay(self.num_timesteps, initial, final, 0, self.exploration_steps)

    # Control

    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        policy, is_pretraining = self.policy, self._is_pretraining()
        with TABLE_LOCK:
            self._states = (
                [] if is_pretraining else [policy.encode_observation(self._last_obs, i) for i in range(self.n_envs)]
            )
            indices = select_epsilon_greedy(
                lambda: [policy.estimate_values(state, training=True) for state in self._states],
                self.n_envs,
                len(policy.tables.tables),
                1.0 if is_pretraining else self.exploration_rate,
                self.generators["exploration"],
            )
        return policy.indices_to_actions(indices), indices

    def _remember(
        self, obs: Obs, next_obs: Obs, actions: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: list[dict]
    ) -> None:
        if self._pretraining is not None and not self.vae_is_fitted:
            return self._pretraining.add_observations(obs)
        steps = zip(self._episodes, self._states, actions.tolist(), rewards.tolist(), dones.tolist(), strict=True)
        for episode, (digest, key), action, reward, done in steps:
            self._exact_match_count += digest in self.policy.tables[action].row_by_digest
            episode.append((digest, key, action, reward))
            if done:
                self._write_episode(episode)
        self._action_count += self.n_envs

    def _write_episode(self, episode: list[EpisodeStep]) -> None:
        """Write the episode's returns to the tables in reverse order, then clear it."""
        returns = discounted_returns([reward for *_, reward in episode], self.gamma)
        entries_by_action = defaultdict(list)
        for (digest, key, action, _), value in zip(reversed(episode), reversed(returns), strict=True):
            entries_by_action[action].append((digest, key, value))
        with TABLE_LOCK:
            for action, action_entries in entries_by_action.items():
                self.policy.tables[action].write_entries(action_entries)
        episode.clear()
        self._n_updates += 1

    def _on_env_reset(self) -> None:
        # With negative rewards, a partial return can be too high, and the max update would keep it permanently.
        self._episodes = [[] for _ in range(self.n_envs)]

    def _explain_missing_updates(self) -> str:
        return "VAE pretraining had not finished" if self._is_pretraining() else "no episode had ended"

    def dump_logs(self) -> None:
        """Write the logs, including the table sizes and the rate of exact matches since the previous call."""
        tables = self.policy.tables.tables
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        if self._action_count:
            self.logger.record("rollout/exact_match_rate", self._exact_match_count / self._action_count)
        self._exact_match_count = self._action_count = 0
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("tables/entries", sum(map(len, tables)))
        self.logger.record("tables/evictions", sum(table.eviction_count for table in tables))
        for action, table in enumerate(tables):
            self.logger.record(f"tables/entries_{action}", len(table), exclude="stdout")
        super().dump_logs()

    # VAE pretraining

    def _is_pretraining(self) -> bool:
        return self._pretraining is not None and not self.vae_is_fitted

    def check_memory(self, total_timesteps: int) -> None:
        """Check that the VAE's training data fits in memory.

        :param total_timesteps: Number of env steps that are about to be run.
        :raises InputError: If it does not fit.
        """
        if self._is_pretraining() and self._pretraining is not None:
            remaining_steps = min(self.vae_steps - self._pretraining.observation_count, total_timesteps)
            check_memory(remaining_steps * spaces.flatdim(self.observation_space), "the VAE's data", "lower vae_steps")

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any) -> RolloutReturn:
        """Collect a rollout or, once the VAE's data is complete and until it is fitted, make one gradient step on it.

        :param env: The training env.
        :param callback: The callback of ``learn``. Its rollout hooks also run around each gradient step.
        :param args: Passed to the base class, as are ``kwargs``.
        :return: The number of collected steps and episodes, and whether training continues.
        """
        pretraining = self._pretraining
        if pretraining is None or self.vae_is_fitted or pretraining.is_collecting:
            return super().collect_rollouts(env, callback, *args, **kwargs)
        callback.on_rollout_start()
        loss = pretraining.train_step(self.generators["vae"], self._shows_progress or self.verbose > 0)
        if not math.isfinite(loss):
            raise self._make_divergence_error(f"the VAE's loss is {loss} in update {pretraining.update_count}")
        self.logger.record("train/vae_loss", loss)
        if pretraining.update_count >= self.vae_updates:
            self.vae_is_fitted, self._pretraining = True, None
        callback.on_rollout_end()
        return RolloutReturn(0, 0, True)

    def _get_vae(self) -> VAE:
        if self.embedding != "vae":
            raise SettingError(f"VAE weights need embedding='vae', got embedding={self.embedding!r}")
        return self.policy.embedding.network  # type: ignore[return-value]

    def save_vae(self, path: PathOrStream) -> None:
        """Save only the VAE, for use as ``vae_weights``.

        :param path: A file path or a binary stream.
        :raises InputError: If ``embedding`` is not "vae".
        """
        weights = {f"embedding.network.{name}": tensor for name, tensor in self._get_vae().state_dict().items()}
        write_archive(path, Archive("VAE", {"fields": {"vae_is_fitted": self.vae_is_fitted}}, {"policy": weights}))

    def _load_vae(self, path: str) -> None:
        archive = read_archive(path, only=["vae_is_fitted"])
        if not archive.data.get("fields", {}).get("vae_is_fitted"):
            raise InputError(f"vae_weights={path} contains no fitted VAE")
        state_dict = {
            name.removeprefix("embedding.network."): value for name, value in archive.parameters["policy"].items()
        }
        try:
            self._get_vae().load_state_dict({name: state_dict[name] for name in self._get_vae().state_dict()})
        except RuntimeError as error:
            raise InputError(
                f"vae_weights={path} does not match key_size={self.key_size} and {self.observation_space}"
            ) from error

    # Saved state

    @property
    def _neighbor_cache_states(self) -> list[dict[str, Any]]:
        return [table.neighbor_cache.capture_state() for table in self.policy.tables.tables]

    @_neighbor_cache_states.setter
    def _neighbor_cache_states(self, states: list[dict[str, Any]]) -> None:
        for table, state in zip(self.policy.tables.tables, states, strict=True):
            table.neighbor_cache.restore_state(state)

    @property
    def _pretraining_state(self) -> dict[str, Any] | None:
        return None if self._pretraining is None else self._pretraining.capture_state()

    @_pretraining_state.setter
    def _pretraining_state(self, state: dict[str, Any] | None) -> None:
        self._pretraining = None if state is None else self._create_pretraining()
        if self._pretraining is not None:
            self._pretraining.restore_state(state)  # type: ignore[arg-type]

    def validate_state(self, state: Any) -> None:
        """Check a stored state, including its neighbor caches and VAE pretraining, without changing the model.

        :param state: A state returned by ``capture_state``.
        :raises InputError: If it does not match this model.
        """
        super().validate_state(state)
        for table, cache in zip(self.policy.tables.tables, state["neighbor_caches"], strict=True):
            table.neighbor_cache.validate_state(cache)
        if state["vae_pretraining"] is not None:
            self._create_pretraining().validate_state(state["vae_pretraining"])


def _has_sticky_actions(env: VecEnv) -> bool:
    """Return whether this package's wrapper, SB3's wrapper or ALE itself repeats actions at random."""
    if get_env_attribute(env, "sticky_actions") is not None:
        return get_env_attribute(env, "sticky_actions") > 0
    spec = get_env_attribute(env, "spec")
    return bool(
        get_env_attribute(env, "action_repeat_probability") or (spec and spec.kwargs.get("repeat_action_probability"))
    )
