"""Evaluation under a preset's protocol: full episodes, raw rewards, a fixed epsilon and a separate random stream."""

import dataclasses
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_paper_algos.algorithms.asynchronous.a3c import A3C
from sb3_paper_algos.algorithms.asynchronous.policies import A3CPolicy
from sb3_paper_algos.base.policy import _EQUIVALENT_TO_ACT, EpsilonGreedyMixin, PaperPolicy, QValuePolicy
from sb3_paper_algos.base.run_metadata import get_run_metadata
from sb3_paper_algos.base.space_checks import check_same_spaces
from sb3_paper_algos.capabilities import get_capabilities
from sb3_paper_algos.envs.registration import find_env_spec, is_atari
from sb3_paper_algos.envs.vec_env import ShallowCopyVecEnv, get_env_attribute
from sb3_paper_algos.errors import InputError
from sb3_paper_algos.evaluation.episodes import RAW_EPISODE
from sb3_paper_algos.evaluation.preparation import prepare_evaluation_env
from sb3_paper_algos.evaluation.statistics import format_score
from sb3_paper_algos.presets import registry
from sb3_paper_algos.presets.environments import build_env
from sb3_paper_algos.presets.run_config import RunConfig, load_run_config, run_config_from_block
from sb3_paper_algos.serialization.isolated_calls import preserve_global_generators
from sb3_paper_algos.serialization.observation_transforms import describe_task, get_observation_transforms, map_gym_envs
from sb3_paper_algos.settings import PositiveInt, Seed, UnitFloat, validate_value

MAX_EPISODE_STEPS = 100_000  # so that an env with no time limit cannot hang an evaluation
_EVALUATION_STREAM_ID = 0xE7A1  # separates the random stream from that of training with the same seed


@dataclasses.dataclass(frozen=True)
class Score:
    """The result of :func:`evaluate`. ``str(score)`` gives a one-line summary.

    :param mean_return: The mean of ``returns``.
    :param std_return: The population standard deviation of ``returns``.
    :param returns: The undiscounted sum of raw rewards of each episode.
    :param lengths: The length of each episode in steps of the unwrapped env, which on Atari are emulator frames.
    :param protocol: The evaluation settings: ``epsilon``, ``episodes``, ``seed``, ``max_frames`` (the Atari frame
        limit, or None) and, only if actions were sampled from the policy, ``sampled``.
    """

    mean_return: float
    std_return: float
    returns: list[float]
    lengths: list[int]
    protocol: dict[str, Any]

    def __str__(self) -> str:
        epsilon, max_frames = self.protocol["epsilon"], self.protocol.get("max_frames")
        action_selection = (
            "sampled actions" if self.protocol.get("sampled") else f"epsilon {epsilon:g}" if epsilon else "greedy"
        )
        details = action_selection + (f", at most {max_frames:,} frames" if max_frames else "")
        mean, std = format_score(self.mean_return), format_score(self.std_return)
        return f"{mean} +/- {std} over {len(self.returns)} episodes ({details})"


def evaluate(
    model: Any,
    env: Any = None,
    preset: str | None = None,
    episodes: int | None = None,
    seed: int = 0,
    epsilon: float | None = None,
    trust: bool = False,
) -> Score:
    """Run evaluation episodes under the protocol of the model's preset.

    The model receives observations transformed as in training, with frozen normalization statistics. Its weights and
    the global random generators are not modified. An episode is truncated, with a warning, after 100,000 steps.

    :param model: A model of this package or of SB3.
    :param env: An env id, a Gymnasium env or a ``VecEnv``. None rebuilds the env of a model from :func:`make`, also
        after ``load``.
    :param preset: The preset whose wrappers and protocol to use. None uses those that the model was made with.
    :param episodes: The number of episodes. None uses the protocol's number, or 20 without a protocol.
    :param seed: The seed of the env and of action selection, from 0 to 2**32 - 1.
    :param epsilon: The probability of a random action; 0 is greedy. None uses the protocol's action selection.
    :param trust: Allow importing wrapper classes outside the allow-list that a loaded model names.
    :return: The return and the length of each episode, with summary statistics.
    :raises InputError: If an argument is invalid, ``env`` is None and the model has no matching env config, or the
        env does not match the model's spaces or observation transforms.
    """
    if not isinstance(env, gym.Env | VecEnv | str | None):
        raise InputError(f"env={env!r} is invalid; expected an env id, a gymnasium.Env or a VecEnv")
    vec_env = ShallowCopyVecEnv([lambda: env]) if isinstance(env, gym.Env) else env if isinstance(env, VecEnv) else None
    run_config = _select_run_config(model, env if isinstance(env, str) else vec_env, preset, trust)
    protocol = {"epsilon": 0.0, "episodes": 20} if run_config is None else run_config.protocol
    episodes = validate_value("episodes", protocol["episodes"] if episodes is None else episodes, PositiveInt)
    action_settings = protocol if epsilon is None else {"epsilon": validate_value("epsilon", epsilon, UnitFloat)}
    seed = validate_value("seed", seed, Seed)
    if vec_env is not None:
        return run_episodes(model, vec_env, episodes, action_settings, seed, run_config=run_config)
    assert run_config is not None
    with preserve_global_generators(), closing(build_evaluation_env(run_config)) as evaluation_env:
        if env is None and preset is None:
            _check_training_task(model, evaluation_env)
        return run_episodes(model, evaluation_env, episodes, action_settings, seed, run_config=run_config)


def _check_training_task(model: Any, env: VecEnv) -> None:
    """Reject a model that was trained, after ``set_env`` or ``load(env=...)``, in another env than ``env``."""
    task = map_gym_envs(env, describe_task)[0]
    if (training_task := get_observation_transforms(model).get("task", task)) != task:
        raise InputError(
            f"env=None is ambiguous: the model was made for {task} but trained in {training_task}; pass env"
        )


def _select_run_config(model: Any, env: VecEnv | str | None, preset: str | None, trust: bool) -> RunConfig | None:
    metadata, algo = get_run_metadata(model), registry.get_algorithm_name(model)
    if metadata and preset is None and (not isinstance(env, str) or find_env_spec(env).id == metadata.env_id):
        return run_config_from_block(**metadata._replace(trust=trust or metadata.trust)._asdict())
    if isinstance(env, VecEnv):
        spec = get_env_attribute(env, "spec")
        if preset is not None and not (algo and spec):
            raise InputError(f"preset={preset!r} needs a registered algorithm and an env that was made from an id")
        return load_run_config(algo, spec.id, preset) if algo and spec and (preset or is_atari(spec)) else None
    if metadata:
        env, preset = env or metadata.env_id, preset or metadata.preset
    if algo is None or not env:
        raise InputError("the model has no stored env config; pass `evaluate` an env or an env id")
    return load_run_config(algo, env, preset)


def build_evaluation_env(run_config: RunConfig, render_mode: str | None = None) -> VecEnv:
    """Build one evaluation env. ``run_episodes`` applies the model's normalization statistics to it."""
    return build_env(run_config, training=False, n_envs=1, seed=None, render_mode=render_mode)


@contextmanager
def _reseed_prediction(model: Any, seed: int) -> Iterator[None]:
    """Seed the model's prediction generator inside the block, since an overridden ``predict`` may use it."""
    generators = get_capabilities(model).get_generators()
    with ExitStack() as scope:
        if "prediction" in generators:
            scope.callback(generators.update, prediction=generators["prediction"])
            generators["prediction"] = np.random.default_rng([_EVALUATION_STREAM_ID, seed, 1])
        yield


def _overrides_prediction(model: Any) -> bool:
    """Whether ``predict`` or ``_predict`` is defined outside this package, on the class or on the instance."""
    package_methods = {
        EpsilonGreedyMixin.predict,
        A3C.predict,
        PaperPolicy.predict,
        A3CPolicy.predict,
        *_EQUIVALENT_TO_ACT,
    }
    methods = (model, "predict"), (model.policy, "predict"), (model.policy, "_predict")
    return any(
        name in vars(owner) or getattr(type(owner), name, None) not in package_methods for owner, name in methods
    )


def _make_action_function(
    model: Any, epsilon: float, sampled: bool, rng: np.random.Generator
) -> Callable[[Any, Any], np.ndarray]:
    """Return a function that maps observations and episode-start flags to actions."""
    is_overridden = _overrides_prediction(model)
    if isinstance(model.policy, QValuePolicy) and not is_overridden:
        return lambda obs, _: model.policy.predict_epsilon_greedy(obs, epsilon, rng)
    space, state = model.action_space, None
    if epsilon and not isinstance(space, spaces.Discrete):
        raise InputError(f"epsilon={epsilon} needs discrete actions, but the action space is {space}")

    def select_actions(obs: Any, episode_starts: Any) -> np.ndarray:
        nonlocal state
        if sampled and isinstance(model.policy, A3CPolicy) and not is_overridden:
            actions, state = model.policy.sample_actions(obs, state, episode_starts, rng)
        else:
            actions, state = model.predict(obs, state, episode_starts, deterministic=not sampled)
            actions = np.array(actions)  # an override may return an array that it reuses
        for env_index in np.flatnonzero(rng.random(len(actions)) < epsilon):
            actions[env_index] = space.start + rng.integers(space.n)
        return actions

    return select_actions


def run_episodes(
    model: Any,
    env: VecEnv,
    episodes: int,
    protocol: dict[str, Any],
    seed: int,
    after_step: Callable[[], Any] | None = None,
    run_config: RunConfig | None = None,
) -> Score:
    """Run ``episodes`` episodes, divided evenly among the envs to avoid a bias toward short episodes.

    :param protocol: Provides ``epsilon``, and ``sampled`` if actions are sampled from the policy.
    :param after_step: Called after each step of ``env``.
    :param run_config: Provides the observation wrappers that ``env`` lacks.
    """
    epsilon, sampled = protocol["epsilon"], protocol.get("sampled", False)
    rng = np.random.default_rng([_EVALUATION_STREAM_ID, seed])
    remaining_episodes = [(episodes + index) // env.num_envs for index in range(env.num_envs)]
    running_returns, step_counts = np.zeros(env.num_envs), np.zeros(env.num_envs, int)
    episode_results: list[tuple[float, int]] = []
    with (
        preserve_global_generators(),
        _reseed_prediction(model, seed),
        prepare_evaluation_env(model, env, run_config, MAX_EPISODE_STEPS) as env,
    ):
        check_same_spaces(env, model.observation_space, model.action_space)
        env_seed = int(rng.integers(2**31))
        random.seed(env_seed)
        np.random.seed(env_seed)
        env.seed(env_seed)
        th.default_generator.manual_seed(env_seed)
        select_actions, obs, dones = (
            _make_action_function(model, epsilon, sampled, rng),
            env.reset(),
            np.ones(env.num_envs, bool),
        )
        while any(remaining_episodes):
            obs, rewards, dones, infos = env.step(select_actions(obs, dones))
            running_returns += rewards
            step_counts += 1
            if after_step is not None:
                after_step()
            # Only a VecEnv without Gymnasium envs, or a VecEnvWrapper, ends an episode without reporting it.
            exceeds_limit = ~dones & (step_counts >= MAX_EPISODE_STEPS)
            for index in np.flatnonzero(dones | exceeds_limit):
                episode_return, length, hit_step_limit = infos[index].get(
                    RAW_EPISODE, (running_returns[index], step_counts[index], exceeds_limit[index])
                )
                if remaining_episodes[index]:
                    episode_results.append((float(episode_return), int(length)))
                    remaining_episodes[index] -= 1
                if hit_step_limit:
                    warnings.warn(
                        f"An evaluation episode was truncated after {MAX_EPISODE_STEPS:,} steps.", stacklevel=3
                    )
                running_returns[index] = step_counts[index] = 0
            if exceeds_limit.any():
                obs, running_returns[:], step_counts[:], dones[:] = env.reset(), 0, 0, True
    returns, lengths = map(list, zip(*episode_results, strict=True))
    score_protocol = {
        "epsilon": epsilon,
        "episodes": episodes,
        "seed": seed,
        "max_frames": get_env_attribute(env, "max_frames"),
    }
    score_protocol |= {"sampled": True} if sampled else {}
    return Score(float(np.mean(returns)), float(np.std(returns)), returns, lengths, score_protocol)
