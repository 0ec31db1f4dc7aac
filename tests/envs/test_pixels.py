import gymnasium as gym
import numpy as np
import pytest

from sb3_paper_algos import InputError, RenderedPixels, evaluate, make
from sb3_paper_algos.envs.camera import select_gl_backend
from sb3_paper_algos.experiments import rendering
from sb3_paper_algos.presets.provenance import resolve_values
from sb3_paper_algos.presets.run_config import load_run_config, run_config_from_block
from sb3_paper_algos.serialization.migrations import migrate_run_record


@pytest.fixture(scope="module")
def require_opengl():
    try:
        select_gl_backend()
    except InputError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("env_id", ["HalfCheetah-v5", "Pendulum-v1"])
def test_step_renders_each_action_repeat(env_id, request):
    if env_id != "Pendulum-v1":
        request.getfixturevalue("require_opengl")
    env, single_step_env = RenderedPixels(gym.make(env_id)), RenderedPixels(gym.make(env_id), action_repeat=1)
    np.testing.assert_array_equal(env.reset(seed=0)[0], np.tile(single_step_env.reset(seed=0)[0], (3, 1, 1)))
    obs, reward, *_ = env.step(env.action_space.high)
    images, rewards, *_ = zip(*(single_step_env.step(env.action_space.high) for _ in range(3)), strict=True)
    assert obs.shape == (9, 64, 64) and reward == sum(rewards) and not np.array_equal(images[0], images[2])
    np.testing.assert_array_equal(obs, np.concatenate(images))


def render_body_mask(env, x):
    """Move the cheetah to ``x`` and return the mask of its pixels. The floor is gray or green."""
    env.reset(seed=0)
    env.unwrapped.set_state(env.unwrapped.init_qpos + np.eye(9)[0] * x, env.unwrapped.init_qvel)
    red, green, _ = env.step(np.zeros(6))[0][:3].astype(int)
    return red > green + 5


def test_camera_tracks_body(require_opengl):
    env = RenderedPixels(gym.make("HalfCheetah-v5"))
    near, far = render_body_mask(env, 0), render_body_mask(env, 30)
    assert near.sum() > 50 and (near & far).sum() > 0.8 * near.sum()


def test_explicit_camera_is_preserved(require_opengl):
    env = RenderedPixels(gym.make("HalfCheetah-v5", camera_id=-1))
    assert render_body_mask(env, 0).any() and not render_body_mask(env, 30).any()


def test_render_episodes_uses_tracking_camera(monkeypatch):
    monkeypatch.setattr(rendering, "run_episodes", lambda model, env, *_: env.get_attr("mujoco_renderer")[0])
    renderer = rendering.render_episodes(
        make("ddpg2016", "Hopper-v5"), load_run_config("ddpg2016", "Hopper-v5"), 1, 0, video=None
    )
    assert renderer.camera_id == renderer.default_cam_config["fixedcamid"] == renderer.model.camera("track").id


def test_window_rendering_preserves_pixel_agent_returns():
    settings = {"buffer_size": 10, "env_kwargs": {"max_episode_steps": 6}}
    model = make("ddpg2016", "Pendulum-v1", "pixels", seed=0, **settings)
    rendered = rendering.render_episodes(
        model, load_run_config("ddpg2016", "Pendulum-v1", "pixels").with_overrides(settings), 1, 0, video=None
    )
    assert rendered.returns == evaluate(model, episodes=1, seed=0).returns and model.env.metadata["render_fps"] == 10


def resolve_stored_follow(config):
    stored = run_config_from_block("ddpg2016", "Hopper-v5", config, None, "pixels", trust=False)
    return resolve_values(stored.with_overrides({"tau": 0.5}))["follow"]


def test_format_1_config_without_follow_keeps_static_camera():
    record = {"format": 1, "algo": "ddpg2016", "config": {"env_wrapper": [{"sb3_paper_algos.RenderedPixels": {}}]}}
    assert not resolve_stored_follow(migrate_run_record(record)["config"])


def test_new_stored_config_keeps_tracking_camera():
    default_wrapper = {"env_wrapper": ["sb3_paper_algos.RenderedPixels"]}
    assert resolve_stored_follow(load_run_config("ddpg2016", "Hopper-v5", "pixels").config)
    assert resolve_stored_follow(load_run_config("ddpg2016", "Hopper-v5").with_overrides(default_wrapper).config)


@pytest.fixture(scope="module")
def pixel_model(require_opengl):
    return make("ddpg2016", "HalfCheetah-v5", "pixels", seed=0).learn(20)


def test_pixels_preset_trains(pixel_model):
    assert pixel_model._n_updates == 5 and pixel_model.batch_size == 16


def test_replay_stores_each_rendering_once(pixel_model):
    assert pixel_model.replay_buffer.stores[""].frames_added <= 1 + 3 + 20 * 9


def test_missing_opengl_error_names_packages(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "glfw")
    monkeypatch.setenv("DISPLAY", "")
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    with pytest.raises(InputError, match="apt-get install libegl1"):
        select_gl_backend.__wrapped__()
