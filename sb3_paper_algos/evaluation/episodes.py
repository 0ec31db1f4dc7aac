"""Reporting of full episodes with raw rewards, independent of an env's wrappers."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from gymnasium.wrappers import AtariPreprocessing, NormalizeReward, OrderEnforcing, PassiveEnvChecker
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.monitor import Monitor

from sb3_paper_algos.envs.atari import NatureAtari
from sb3_paper_algos.evaluation.wrapper_chain import WrapperChain, patch_attributes

RAW_EPISODE = "raw_episode"  # info key of an episode's last step: (return, length, hit_step_limit)


class RewardRecorder(gym.Wrapper):
    """Records rewards below the wrappers that modify them or repeat actions. ``reset`` creates a new list."""

    rewards: list[float]
    is_done = False

    def reset(self, **kwargs: Any) -> Any:
        self.rewards = []
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.rewards.append(float(result[1]))
        self.is_done = result[2] or result[3]
        return result


class EpisodeReporter(gym.Wrapper):
    """The outermost wrapper. It continues the episode after a life loss: a termination with no inner ``reset``."""

    def __init__(self, env: gym.Env, recorder: RewardRecorder, max_steps: int) -> None:
        super().__init__(env)
        self._recorder, self._max_steps, self._step_count = recorder, max_steps, 0
        self._pending_reset: Any = None

    def reset(self, *, seed: int | None = None, **kwargs: Any) -> Any:
        pending, self._pending_reset, self._step_count = self._pending_reset, None, 0
        return pending if pending is not None and seed is None else self.env.reset(seed=seed, **kwargs)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        rewards = self._recorder.rewards
        self._step_count += 1
        if terminated and not truncated and not self._recorder.is_done:
            reset_result = self.env.reset()
            if self._recorder.rewards is rewards:
                obs, terminated = reset_result[0], False
            else:
                self._pending_reset = reset_result
        hit_step_limit = self._step_count >= self._max_steps and not (terminated or truncated)
        if terminated or truncated or hit_step_limit:
            info = info | {RAW_EPISODE: (round(sum(rewards), 6), len(rewards), hit_step_limit)}  # rounded as by Monitor
        return obs, reward, terminated, truncated or hit_step_limit, info


def count_base_layers(layers: list[gym.Env]) -> int:
    """Count the innermost ``layers`` that the env id creates: its entry point and its registered wrappers."""
    spec = layers[0].spec and gym.registry.get(layers[0].spec.id)
    registered = [load_env_creator(wrapper.entry_point) for wrapper in spec.additional_wrappers] if spec else []
    classes = [type(layer) for layer in layers]
    indices = [classes.index(cls) for cls in (PassiveEnvChecker, OrderEnforcing, *registered) if cls in classes]
    return 1 + max(indices, default=0)


def report_raw_episodes(chain: WrapperChain, max_steps: int) -> None:
    """Make ``chain`` run full episodes of at most ``max_steps`` steps and report them under ``RAW_EPISODE``."""
    index = count_base_layers(chain.layers)
    chain.layers.insert(index, recorder := RewardRecorder(chain.layers[index - 1]))
    for layer in chain.layers:
        if isinstance(layer, NatureAtari | AtariPreprocessing):
            patch_attributes(chain.scope, layer, terminal_on_life_loss=False)
        elif isinstance(layer, Monitor):
            patch_attributes(chain.scope, layer, allow_early_resets=True)
        elif isinstance(layer, NormalizeReward):
            patch_attributes(chain.scope, layer, _update_running_mean=False, discounted_reward=layer.discounted_reward)
    chain.remove_layers(EpisodicLifeEnv)
    chain.layers.append(EpisodeReporter(chain.layers[-1], recorder, max_steps))
