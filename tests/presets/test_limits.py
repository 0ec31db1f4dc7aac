"""Sizes above their limits are rejected before anything is built."""

import re
from pathlib import Path

import pytest

from sb3_paper_algos import DQN2015, InputError, make, make_env, setting_limits
from sb3_paper_algos.envs import registration
from sb3_paper_algos.presets.run_config import load_run_config
from tests.small_models import make_small_model


@pytest.fixture
def forbid_envs(monkeypatch):
    """Fail if an env is created. Every other allocation needs the env's spaces, and so comes later."""
    monkeypatch.setattr(registration, "create_env", lambda *args, **kwargs: pytest.fail("an env was built"))


@pytest.mark.usefixtures("forbid_envs")
@pytest.mark.parametrize("algo", ["dqn2015", "dqn"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("buffer_size: 1e12", "buffer_size=1,000,000,000,000.* limit of 1,000,000,000"),
        ("batch_size: 1e9", "batch_size=1,000,000,000.* limit of 1,000,000"),
        ("n_envs: 1e7", "n_envs=10,000,000 .* limit of 10,000"),
        ("frame_stack: 1e6", "frame_stack=1,000,000 .* limit of 1,000"),
        ("policy_kwargs: {net_arch: [1e9]}", "net_arch=.* limit of 100,000"),
        ("policy_kwargs: {net_arch: [50000, 50000]}", "2,500,000,000 weights"),
        ("policy_kwargs: 'dict(net_arch=[8] * 1001)'", "1,001 layers"),
        ("policy_kwargs: {features_extractor_kwargs: {features_dim: 1e9}}", "features_dim="),
        ("policy_kwargs: {features_extractor_kwargs: {convolutions: [[9000, 3, 1, 0], [9000, 8, 1, 0]]}}", "weights"),
        ("batch_size: 1e6, n_steps: 1e4", "batch_size=1,000,000 with n_steps=10,000"),
        ("env_wrapper: {sb3_paper_algos.NatureAtari: {screen_size: 5000, stack_size: 100}}", "2,500,000,000 elements"),
        ("vec_env_wrapper: {stable_baselines3.common.vec_env.VecFrameStack: {n_stack: 1e6}}", "n_stack="),
    ],
)
def test_config_above_limit_is_rejected_before_allocation(algo, line, message, tmp_path):
    (tmp_path / "config.yml").write_text(f"default: {{{line}}}")
    with pytest.raises(InputError, match=message):
        make(algo, "CartPole-v1", conf=tmp_path / "config.yml")


@pytest.mark.usefixtures("forbid_envs")
@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("dqn2013", {"held_out_states": 10**9}),
        ("a3c", {"n_workers": 10**6}),
        ("a3c", {"policy_kwargs": {"lstm_units": 10**6}}),
        ("gorila", {"n_shards": 10**6}),
        ("mfec", {"key_size": 10**9}),
        ("dsr", {"policy_kwargs": {"head_arch": [10**5] * 2}}),
        ("ddpg2016", {"policy_kwargs": {"net_arch": {"pi": [8], "qf": [10**5] * 2}}}),
    ],
)
def test_constructor_rejects_size_before_allocation(algo, settings):
    with pytest.raises(InputError, match="above the limit"):
        make_small_model(algo, "CartPole-v1", **settings)


@pytest.mark.usefixtures("forbid_envs")
def test_make_env_rejects_size_before_allocation():
    with pytest.raises(InputError, match="n_envs=10,000,000"):
        make_env("dqn2015", "CartPole-v1", n_envs=10**7)


def test_stored_setting_above_limit_is_rejected(tmp_path):
    model = make_small_model("dqn2015")
    model.batch_size = 10**9
    model.save(tmp_path / "model")
    with pytest.raises(InputError, match="batch_size=1,000,000,000"):
        DQN2015.load(tmp_path / "model")


def test_value_at_limit_is_accepted():
    assert load_run_config("dqn2015", "CartPole-v1").with_overrides({"n_envs": 10_000}).config["n_envs"] == 10_000


def test_docs_state_every_limit():
    rows = re.findall(r"^\| ([\d,]+) \| (.*) \|$", (Path(__file__).parents[2] / "docs/presets.md").read_text(), re.M)
    documented_limits = {
        name: int(limit.replace(",", "")) for limit, names in rows for name in re.findall(r"`(\w+)`", names)
    }
    assert documented_limits == setting_limits.SETTING_LIMITS
