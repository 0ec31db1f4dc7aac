import subprocess
import sys

import cv2
import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.atari_wrappers import AtariWrapper

from sb3_paper_algos import DQN2015, Atari2013, EpisodicControlAtari, InputError, NatureAtari, make, make_env


class FrameRecorder(gym.Wrapper):
    """Records each emulator frame as (action or None for a reset, RGB screen, reward, lives, game over)."""

    def __init__(self, game):
        super().__init__(gym.make(game))
        self.frames = []

    def record_frame(self, action, reward=0.0, game_over=False):
        self.frames.append((action, self.unwrapped.ale.getScreenRGB(), reward, self.unwrapped.ale.lives(), game_over))

    def reset(self, **kwargs):
        result = self.env.reset(**kwargs)
        self.record_frame(None)
        return result

    def step(self, action):
        result = self.env.step(action)
        self.record_frame(action, result[1], result[2])
        return result


def compute_reference_frame(screens, height=84, crop=slice(None)):
    luminance = np.max(screens, axis=0) @ [0.299, 0.587, 0.114]
    return cv2.resize(luminance, (84, height), interpolation=cv2.INTER_AREA)[crop]


def assert_is_floor(frame, exact):
    """Assert that ``frame`` is the floor of ``exact``, up to OpenCV's rounding error."""
    assert (frame <= exact + 1e-3).all() and (frame > exact - 1 - 1e-3).all()
    is_integer = np.abs(exact - exact.round()) < 1e-9
    assert (frame[is_integer] == exact.round()[is_integer]).all()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("game", ["BreakoutNoFrameskip-v4", "ALE/MsPacman-v5"])
def test_nature_preprocessing_matches_reference_across_episodes(game, training):
    recorder = FrameRecorder(game)
    env, rng, termination_causes, max_reward = NatureAtari(recorder, training), np.random.default_rng(0), [], 0
    obs, previous_obs, lives = env.reset(seed=0)[0], np.zeros((4, 84, 84)), recorder.frames[-1][3]
    while termination_causes.count("game") < 2:
        assert_is_floor(obs[-1], compute_reference_frame([frame[1] for frame in recorder.frames[-2:]]))
        np.testing.assert_array_equal(obs[:-1], previous_obs[1:])
        del recorder.frames[:-1]
        action, previous_obs = rng.integers(env.action_space.n), obs
        obs, reward, terminated, truncated, _ = env.step(action)

        actions, _, rewards, lives_left, game_over = zip(*recorder.frames[1:], strict=True)
        is_terminal = [ended or (training and left < lives) for ended, left in zip(game_over, lives_left, strict=True)]
        assert set(actions) == {action} and not any(is_terminal[:-1]) and (len(actions) == 4 or is_terminal[-1])
        assert (reward, terminated, truncated) == (
            np.clip(sum(rewards), -1, 1) if training else sum(rewards),
            is_terminal[-1],
            False,
        )
        max_reward, lives = max(max_reward, reward), lives_left[-1]
        if terminated:
            assert_is_floor(obs[-1], compute_reference_frame([frame[1] for frame in recorder.frames[-2:]]))
            termination_causes.append("game" if game_over[-1] else "life")
            recorder.frames.clear()
            obs, previous_obs = env.reset()[0], np.zeros((4, 84, 84))
            reset_actions, lives = [frame[0] for frame in recorder.frames], recorder.frames[-1][3]
            assert (
                reset_actions == [None if game_over[-1] else 0] + [0] * (len(reset_actions) - 1)
                and 2 <= len(reset_actions) <= 31
            )
    assert ("life" in termination_causes) == training and max_reward > 0


def test_noop_starts_cover_1_to_30_frames():
    env = NatureAtari(gym.make("ALE/Breakout-v5"))
    env.reset(seed=0)
    assert {env.reset()[1]["episode_frame_number"] for _ in range(200)} == set(range(1, 31))


@pytest.mark.parametrize(("game", "frame_skip"), [("ALE/Seaquest-v5", 4), ("ALE/SpaceInvaders-v5", 3)])
def test_2013_preprocessing_matches_reference(game, frame_skip):
    recorder = FrameRecorder(game)
    env = Atari2013(recorder)
    env.reset(seed=0)
    for step in range(1, 80):
        obs = env.step(step % 6)[0]
        assert len(recorder.frames) == 1 + frame_skip * step
        assert_is_floor(obs[-1], compute_reference_frame([recorder.frames[-1][1]], 110, slice(18, 102)))


def test_episodic_control_wrapper_has_paper_defaults():
    env, rng, total_reward, done = EpisodicControlAtari(gym.make("ALE/Qbert-v5")), np.random.default_rng(0), 0, False
    assert env.reset(seed=0)[0].shape == (1, 84, 84)
    while not done:
        _, reward, done, _, info = env.step(rng.integers(6))
        total_reward += reward
    assert info["lives"] == 0 and total_reward == info["episode"]["r"] >= 25


def collect_pong_steps(env_id, **overrides):
    """Return the observations of 150 fixed actions, and the number of emulator frames in the last step."""
    env = make_env("dqn2015", env_id, seed=0, **overrides)
    env.reset()
    observations, _, _, infos = zip(*(env.step(np.array([2 + step // 3 % 2])) for step in range(150)), strict=True)
    return np.array(observations), infos[-1][0]["episode_frame_number"] - infos[-2][0]["episode_frame_number"]


@pytest.fixture(scope="module")
def no_frameskip_observations():
    return collect_pong_steps("PongNoFrameskip-v4")[0]


def test_v5_id_matches_no_frameskip_id(no_frameskip_observations):
    observations, frame_count = collect_pong_steps("ALE/Pong-v5")
    assert frame_count == 4 and np.array_equal(observations, no_frameskip_observations)


def test_only_v5_id_logs_equivalence_note(caplog):
    for env_id in ("ALE/Pong-v5", "PongNoFrameskip-v4"):
        make_env("dqn2015", env_id)
    assert caplog.text.count("the same game as PongNoFrameskip-v4") == 1


@pytest.mark.parametrize("overrides", [{"sticky_actions": 0.25}, {"env_kwargs": {"repeat_action_probability": 0.25}}])
def test_sticky_actions_change_observations(no_frameskip_observations, overrides):
    assert not np.array_equal(collect_pong_steps("ALE/Pong-v5", **overrides)[0], no_frameskip_observations)


@pytest.mark.parametrize("interface", ["make", "class"])
def test_episode_statistics_cover_full_unclipped_games(interface):
    if interface == "make":
        model = make("dqn2015", "ALE/MsPacman-v5", seed=0)
    else:
        model = DQN2015("CnnPolicy", NatureAtari(gym.make("ALE/MsPacman-v5")), seed=0)
    with pytest.warns(UserWarning, match="no update"):
        model.learn(900)
    games, clipped_rewards = model.ep_info_buffer, model.replay_buffer.rewards
    assert model._episode_num >= 3 * len(games)
    assert games[0]["r"] > clipped_rewards.sum() > 0 and clipped_rewards.max() == 1


def test_three_action_pong_uses_xitari_actions():
    recorder = FrameRecorder("ALE/Pong-v5")
    env = NatureAtari(recorder, three_action_pong=True)
    env.reset(seed=0)
    meanings = [
        recorder.unwrapped.get_action_meanings()[env.step(action) and recorder.frames[-1][0]] for action in range(3)
    ]
    assert env.action_space.n == 3 and meanings == ["NOOP", "RIGHT", "LEFT"]


def test_non_ale_env_is_rejected():
    with pytest.raises(InputError, match="needs an ALE game"):
        NatureAtari(gym.make("CartPole-v1"))


def test_preprocessed_env_is_rejected():
    with pytest.raises(InputError, match="already preprocessed"):
        NatureAtari(AtariWrapper(gym.make("PongNoFrameskip-v4")))


def test_first_use_has_no_global_side_effects():
    script = (
        "import logging, sys, torch, sb3_paper_algos as s; before = torch.get_num_threads()\n"
        "s.DQN2015('MlpPolicy', 'ALE/Pong-v5'); s.make('dqn2015', 'CartPole-v1', learning_starts=0).learn(50)\n"
        "assert torch.get_num_threads() == before and not logging.root.handlers\n"
        "assert not {'faiss', 'optuna', 'mujoco', 'ray', 'rl_zoo3'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_blank_background_subtracts_most_frequent_gray_level():
    default_env, blanked_env = (NatureAtari(gym.make("ALE/Pong-v5"), blank_background=blank) for blank in (False, True))
    default_env.reset(seed=0), blanked_env.reset(seed=0)
    for _ in range(30):
        frames, blanked_frames = default_env.step(2)[0].astype(int), blanked_env.step(2)[0]
    assert frames.min() < 87 == np.median(frames) < frames.max()  # 87 is Pong's background
    np.testing.assert_array_equal(blanked_frames, abs(frames - 87))
