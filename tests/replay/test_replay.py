import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_paper_algos import DQN2015, Checkpointer, InputError, Replay, make, system_resources
from sb3_paper_algos.replay import stores
from tests.small_models import RandomEnv, get_weights, is_bitwise_equal

ATARI_SPACE = spaces.Box(0, 255, (4, 84, 84), np.uint8)
SMALL_PAGE_BYTES = 40 * 84 * 84


def compute_n_step_transition(log, first, n_steps, gamma):
    """Reference for one env's ``log`` of (obs, action, reward, next_obs, done, timeout, follows_previous)."""
    last = first
    while last - first + 1 < n_steps and not log[last][4] and last + 1 < len(log) and log[last + 1][6]:
        last += 1
    total = sum(gamma ** (step - first) * log[step][2] for step in range(first, last + 1))
    terminal = log[last][4] and not log[last][5]
    return log[first][0], [log[first][1]], total, 0 if terminal else gamma ** (last - first + 1), log[last][3]


def assert_matches_logs(replay, logs, gamma):
    rows = range(max(len(logs[0]) - replay.buffer_size, 0), len(logs[0]))
    positions = [(row, env) for row in rows for env in range(len(logs))]
    batch = replay.gather_transitions(np.array([row % replay.buffer_size * len(logs) + env for row, env in positions]))
    expected = [compute_n_step_transition(logs[env], row, replay.n_steps, gamma) for row, env in positions]
    for actual, reference in zip(batch, zip(*expected, strict=True), strict=True):
        np.testing.assert_allclose(actual, reference, atol=1e-5)


@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(1, 25), st.integers(1, 4), st.booleans(), st.booleans())
def test_replay_matches_naive_buffer(seed, n_envs, rows, n_steps, images, compress):
    rng, space = np.random.default_rng(seed), spaces.Box(0, 255 if images else 9, (3, 5, 5), np.uint8)

    def create_replay():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(stores, "PAGE_BYTES", 75)
            settings = {"n_envs": n_envs, "n_steps": n_steps, "gamma": 0.9, "compress": compress}
            replay = Replay(rows * n_envs, space, spaces.Discrete(4), **settings)
            assert replay.stores
        return replay

    def sample_frames():  # four distinct values, so duplicate and blank frames are frequent
        return np.tile(rng.integers(0, 4, (n_envs, 1, 1, 1), np.uint8), (1, 1, 5, 5))

    def sample_initial_obs():
        return np.concatenate([np.zeros((n_envs, 2, 5, 5), np.uint8), sample_frames()], axis=1)

    replay, logs, obs = create_replay(), [[] for _ in range(n_envs)], sample_initial_obs()
    for _ in range(80):
        has_discontinuity = rng.random() < 0.1
        if has_discontinuity:
            obs = sample_initial_obs()
            replay.mark_discontinuity()
        if rng.random() < 0.1:
            replay, state = create_replay(), replay.capture_state()
            replay.restore_state(state)
        next_obs = np.concatenate([obs[:, 1:], sample_frames()], axis=1)
        action = rng.integers(4, size=n_envs)
        reward = rng.normal(size=n_envs)
        done = rng.random(n_envs) < 0.2
        timeout = done & (rng.random(n_envs) < 0.5)
        replay.add(obs, next_obs, action, reward, done, [{"TimeLimit.truncated": flag} for flag in timeout])
        for env, log in enumerate(logs):
            log.append(
                (obs[env], action[env], reward[env], next_obs[env], done[env], timeout[env], not has_discontinuity)
            )
        obs = np.where(done[:, None, None, None], sample_initial_obs(), next_obs)
        assert_matches_logs(replay, logs, 0.9)


def test_n_step_returns_stop_at_model_discontinuities(tmp_path):
    logs = [[], []]

    class LoggingWrapper(gym.Wrapper):
        def __init__(self, rank):
            super().__init__(gym.wrappers.FrameStackObservation(RandomEnv(spaces.Box(0, 255, (5, 5), np.uint8)), 3))
            self.log = logs[rank]

        def reset(self, **kwargs):
            self.obs, self.follows = self.env.reset(**kwargs)[0], False
            return self.obs, {}

        def step(self, action):
            obs, reward, terminated, truncated, _ = result = self.env.step(action)
            self.log.append((self.obs, action, reward, obs, terminated or truncated, truncated, self.follows))
            self.obs, self.follows = obs, True
            return result

    def create_envs():
        ranks = iter(range(2))
        return make_vec_env(lambda: LoggingWrapper(next(ranks)), 2)

    model = DQN2015("MlpPolicy", create_envs(), learning_starts=0, buffer_size=90, n_steps=3, train_freq=1, seed=0)
    model.learn(20).learn(18).learn(100, lambda *_: model.num_timesteps < 22, reset_num_timesteps=False)
    model.learn(6, reset_num_timesteps=False).set_env(create_envs())
    model.learn(22, reset_num_timesteps=False).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    model = DQN2015.load(tmp_path / "model", create_envs())
    model.load_replay_buffer(tmp_path / "replay")
    model.learn(30, reset_num_timesteps=False)
    assert model.replay_buffer.full
    assert_matches_logs(model.replay_buffer, logs, 0.99)


@pytest.fixture(scope="module")
def breakout_replays():
    """The replay buffers of DQN2015 and of SB3's DQN after the same actions under SB3's Atari wrappers."""

    def collect_replay(algorithm_class):
        env = make_atari_env("BreakoutNoFrameskip-v4", 2, seed=0, env_kwargs={"max_episode_steps": 500})
        model = algorithm_class("CnnPolicy", VecFrameStack(env, 4), buffer_size=400, seed=0, learning_starts=10**6)
        action_rng = np.random.default_rng(0)
        model._act = model._sample_action = lambda *_: (action_rng.integers(4, size=2),) * 2
        return model.learn(400).replay_buffer

    with pytest.warns(UserWarning, match="no update"):
        return collect_replay(DQN2015), collect_replay(DQN)


def test_collected_transitions_match_sb3(breakout_replays):
    replay, sb3_replay = breakout_replays
    batch, is_terminal = replay.gather_transitions(np.arange(400)), sb3_replay.dones > sb3_replay.timeouts
    assert type(sb3_replay) is ReplayBuffer and sb3_replay.timeouts.any() and is_terminal.any()
    np.testing.assert_array_equal(batch.obs, sb3_replay.observations.reshape(-1, 4, 84, 84))
    np.testing.assert_array_equal(batch.next_obs, sb3_replay.next_observations.reshape(-1, 4, 84, 84))
    np.testing.assert_array_equal(batch.discount == 0, is_terminal.ravel())


def test_frames_are_shared_under_sb3_wrappers(breakout_replays):
    replay, sb3_replay = breakout_replays
    assert replay.stores[""].frames_added <= 400 + sb3_replay.dones.sum() + 3


def test_sampling_is_uniform_over_transitions():
    replay = Replay(40, spaces.Box(0, 9, (1,)), spaces.Discrete(2), n_envs=2)
    for row in range(5):
        obs = np.float32([[2 * row], [2 * row + 1]])
        replay.add(obs, obs, np.zeros(2), np.zeros(2), np.zeros(2), [{}, {}])
    replay.rng = np.random.default_rng(0)
    counts = np.bincount(replay.sample(20_000).observations.cpu().numpy().ravel().astype(int))
    assert len(counts) == 10 and np.abs(counts - 2000).max() < 150


@pytest.fixture
def get_peak_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


def test_unused_replay_allocates_no_storage(get_peak_bytes):
    Replay(10**6, ATARI_SPACE, spaces.Discrete(4))
    assert get_peak_bytes() < 100_000


def test_memory_is_one_frame_per_step_after_wraparound(get_peak_bytes):
    rng, obs = np.random.default_rng(0), np.zeros((1, 4, 84, 84), np.uint8)
    replay = Replay(4000, ATARI_SPACE, spaces.Discrete(4))
    for _ in range(12_000):
        next_obs = np.roll(obs, -1, axis=1)
        next_obs[0, -1, 0] = rng.integers(256, size=84)
        replay.add(obs, next_obs, np.zeros(1), np.zeros(1), np.zeros(1), [{}])
        obs = next_obs
    assert get_peak_bytes() < 4000 * 7200 + 3 * stores.PAGE_BYTES


def test_memory_estimate_is_capped_at_capacity():
    assert Replay(10**6, ATARI_SPACE, spaces.Discrete(4)).estimate_bytes(10**7, stack_size=4) < 7.5e9


@pytest.mark.parametrize(
    ("algo", "env", "preset", "gigabytes"),
    [("dqn2015", "ALE/Pong-v5", None, 7.1), ("ddpg2016", "Pendulum-v1", "pixels", 37.0)],
)
def test_memory_check_precedes_first_step(monkeypatch, algo, env, preset, gigabytes):
    monkeypatch.setattr(system_resources, "get_available_memory", lambda: 4e9)
    model = make(algo, env, preset)
    with pytest.raises(InputError, match=rf"needs {gigabytes} GB, but 4.0 GB is available"):
        model.learn(2 * 10**6)
    assert model.num_timesteps == 0
    with pytest.warns(UserWarning, match="no update"):
        assert model.learn(4).num_timesteps == 4  # a short run needs memory for its own steps only


def make_breakout_model(compress):
    settings = {"learning_starts": 120, "buffer_size": 100, "batch_size": 4, "held_out_states": 0}
    return make("dqn2015", "BreakoutNoFrameskip-v4", seed=0, replay_buffer_kwargs={"compress": compress}, **settings)


@pytest.fixture(scope="module")
def resumed_compressed_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoints")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stores, "PAGE_BYTES", SMALL_PAGE_BYTES)
        make_breakout_model(compress=True).learn(140, Checkpointer(directory))
        return make_breakout_model(compress=True).learn(180, Checkpointer(directory))


def test_compression_preserves_weights_through_resume(resumed_compressed_model):
    expected = get_weights(make_breakout_model(compress=False).learn(180))
    assert is_bitwise_equal(get_weights(resumed_compressed_model), expected)


def test_compression_shrinks_atari_pages_tenfold(resumed_compressed_model):
    *full_pages, _ = resumed_compressed_model.replay_buffer.stores[""].pages.values()
    assert full_pages and all(sum(array.nbytes for array in page) < SMALL_PAGE_BYTES / 10 for page in full_pages)


def test_restore_rejects_frames_of_another_size():
    small, large = (stores.FrameStore(spaces.Box(0, 255, (1, side, side), np.uint8), 2, 1, False) for side in (4, 8))
    with pytest.raises(InputError, match=r"shape \(64,\), expected \(16,\)"):
        small.restore_state(large.capture_rows(0))
