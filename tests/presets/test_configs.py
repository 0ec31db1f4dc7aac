"""Config parsing: accepted notations, invalid input and untrusted files."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch as th
import yaml
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from sb3_paper_algos import InputError, make, register_preset
from sb3_paper_algos.presets import registry
from sb3_paper_algos.presets.expressions import parse_assignments, parse_expression
from sb3_paper_algos.presets.run_config import load_run_config
from sb3_paper_algos.presets.yaml_loader import parse_yaml
from tests.small_models import IMAGE_SPACE, VECTOR_SPACE, RandomEnv

VALID_CONFIG = """\
# Réglages
base: &base
  policy: 'MlpPolicy'
  learning_rate: 1e-4
  n_timesteps: 1e6
CartPole-v1:
  <<: *base
  buffer_size: !!float 1e4
  train_freq: [2, "step"]
  policy_kwargs: "dict(net_arch=[8, 8], activation_fn=nn.Tanh)"
"""


@pytest.fixture
def write_config(tmp_path):
    def write_content(content):
        (tmp_path / "mine.yml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "mine.yml"

    return write_content


@pytest.mark.parametrize(
    "content",
    [
        VALID_CONFIG,
        VALID_CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
        VALID_CONFIG.replace("\n", "\r\n").encode("utf-16"),
        VALID_CONFIG.replace("1e6", "1,000,000").replace("1e-4", "'0.0001'").replace("!!float 1e4", "10k"),
        VALID_CONFIG.replace("1e6", "1_000_000.0").replace("1e-4", ".1E-3").replace("!!float 1e4", "010000"),
        VALID_CONFIG.replace("1e-4", "const_0.0001").replace("[8, 8]", "[2**3] * 2"),
    ],
)
def test_equivalent_notations_give_equal_settings(write_config, content):
    model = make("dqn2015", "CartPole-v1", conf=write_config(content))
    assert (model.learning_rate, model.n_timesteps, model.train_freq.frequency) == (1e-4, 10**6, 2)
    assert (model.buffer_size, type(model.buffer_size)) == (10**4, int)
    assert (model.policy.net_arch, model.policy.activation_fn) == ([8, 8], th.nn.Tanh)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gamma: 0,99", "gamma must be .* write 0.99"),
        ("learning_starts: 10,000", "write 10000 or 10.000"),
        ("gama: 0.5", "'gama'; did you mean 'gamma'"),
        ("batch_size: 0", "batch_size must be a whole number of at least 1"),
        ("batch_size: 3.5", "batch_size must be a whole number"),
        ("batch_size: true", "batch_size must be a whole number"),
        ("gamma: .nan", "gamma must be"),
        ("buffer_size: 5", "'buffer_size' is given twice, on lines 8 and 11"),
        ("\tgamma: 1", "line 11: .* tabs"),
        ("gamma:\u00a00.5\n  tau: 1", "no-break spaces"),
        ("loss: hubber", "'huber' or 'squared'"),
        ("env_wrapper: sb3_paper_algos.NatureAtary", "did you mean 'NatureAtari'"),
        ("policy: mlppolicy", "did you mean 'MlpPolicy'"),
        ("noise_std: 0.1", "noise_type and noise_std"),
    ],
)
def test_config_error_names_location(write_config, line, message):
    with pytest.raises(InputError, match=f"mine.yml.*{message}"):
        make("dqn2015", "CartPole-v1", conf=write_config(VALID_CONFIG + ("" if line[0] == "\t" else "  ") + line))


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ALIAS_BOMB, "aliases are expanded"),
        ("a: " + "[" * 100_000, "levels deep"),
        ("a: &a [*a]", "undefined or recursive"),
        ("# " + "x" * 300_000, "larger than 256 kB"),
        ("", "empty"),
        ("- a", "mapping"),
        (VALID_CONFIG.encode("cp1252"), "save it as UTF-8"),
        ("Acrobot-v1: {}", "no block for CartPole-v1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_oversized_or_malformed_file_is_rejected(write_config, content, message):
    with pytest.raises(InputError, match=message):
        load_run_config("dqn2015", "CartPole-v1", conf=write_config(content))


@pytest.mark.parametrize(
    "line",
    [
        "policy_kwargs: \"open('MARK', 'w')\"",
        "policy_kwargs: \"dict(net_arch=__import__('pathlib').Path('MARK').touch())\"",
        "gamma: !!python/object/apply:builtins.open ['MARK', 'w']",
        "env_wrapper: planted.Wrapper",
        "callback: planted.Wrapper",
        "policy: planted.Wrapper",
        "replay_buffer_class: planted.Wrapper",
        "policy_kwargs: {activation_fn: planted.Wrapper}",
        "monitor_kwargs: {filename: 'MARK'}",
    ],
)
def test_untrusted_config_executes_no_code(write_config, tmp_path, monkeypatch, line):
    marker = tmp_path / "marker"
    (tmp_path / "planted.py").write_text(f"open({str(marker)!r}, 'w')\nfrom gymnasium import Wrapper")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="--trust" if "planted" in line else None):
        make("dqn2015", "CartPole-v1", conf=write_config(f"CartPole-v1:\n  {line.replace('MARK', str(marker))}"))
    assert not list(tmp_path.glob("marker*"))


def test_trust_allows_unlisted_wrapper(write_config):
    conf = write_config("CartPole-v1:\n  env_wrapper: gymnasium.Wrapper")
    assert type(make("dqn2015", "CartPole-v1", conf=conf, trust=True).env.envs[0]) is gym.Wrapper


PLAIN_DATA = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**12), 10**12)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text("abc -:#'"),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text("abc", min_size=1), inner, max_size=4),
    max_leaves=12,
)


@given(PLAIN_DATA)
def test_plain_data_round_trips_through_each_syntax(value):
    assert parse_yaml(yaml.safe_dump(value)) == parse_yaml(json.dumps(value)) == parse_expression(repr(value)) == value


@given(st.text("[]{}()&*!:,-'\"<>=?|#%. \n\tae019", max_size=40) | st.binary(max_size=30))
def test_parsers_raise_only_input_error(text):
    for parse in (parse_yaml, parse_expression) if isinstance(text, str) else (parse_yaml,):
        try:
            repr(parse(text))
        except InputError as error:
            assert str(error)


@given(
    st.integers(1, 999),
    st.integers(-8, 8),
    st.sampled_from(["{}e{}", "{}E{:+03d}", "{}.e{}", "+{}.0e{}", "!!float {}e{}"]),
)
def test_yaml_parses_scientific_notation(mantissa, exponent, template):
    assert parse_yaml("x: " + template.format(mantissa, exponent))["x"] == float(f"{mantissa}e{exponent}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e-3", 1e-3),
        ("lin_0.1", "lin_0.1"),
        ("dict(x=[1])", {"x": [1]}),
        ("0,99", "0,99"),
        ("true", True),
        ("'MlpPolicy'", "MlpPolicy"),
        ("dir/file.zip", "dir/file.zip"),
        ("(1,'episode')", (1, "episode")),
    ],
)
def test_assignment_value_is_parsed(text, expected):
    assert parse_assignments([f"a:{text}", "b:1"]) == {"a": expected, "b": 1}


@pytest.mark.parametrize("assignments", [["gamma=1"], ["a:1", "a:2"], ["a:(9**9**9)"], ["a:[0]*10**9"]])
def test_invalid_assignment_is_rejected(assignments):
    with pytest.raises(InputError):
        parse_assignments(assignments)


def test_policy_kwargs_override_keeps_other_entries():
    model = make("dqn2015", "CartPole-v1", policy_kwargs={"net_arch": [4]})
    assert model.policy.net_arch == [4] and type(model.policy.optimizer).__name__ == "Adam"


def test_override_replaces_conflicting_preset_setting():
    assert "exploration_steps" in load_run_config("dqn2015", "CartPole-v1").config
    assert make("dqn2015", "CartPole-v1", exploration_fraction=0.5).exploration_fraction == 0.5


def test_dotted_override_sets_nested_value():
    model = make("dqn2015", "CartPole-v1", **{"policy_kwargs.optimizer_kwargs.eps": 0.5})
    assert model.policy.optimizer.defaults["eps"] == 0.5


@pytest.mark.parametrize(
    ("space", "policy"),
    [(VECTOR_SPACE, "DQNPolicy"), (IMAGE_SPACE, "CnnPolicy"), (spaces.Dict(a=VECTOR_SPACE), "MultiInputPolicy")],
)
def test_env_without_block_uses_default_block(space, policy, caplog, monkeypatch):
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", lambda: RandomEnv(space)))
    assert type(make("dqn2015", "Mine-v0").policy).__name__ == policy
    assert "gets the block 'default'" in caplog.text


def test_registered_preset_file_is_used(write_config, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    register_preset("dqn2015", "mine", write_config(VALID_CONFIG))
    assert make("dqn2015", "CartPole-v1", "mine").buffer_size == 10_000


def test_entry_point_registers_preset(monkeypatch):
    class EntryPoint:
        def load(self):
            return lambda: register_preset("mfec", "plugin", {"default": {"k": 3}})

    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "entry_points", lambda group: [EntryPoint()])
    registry._load_plugins.cache_clear()
    assert make("mfec", "CartPole-v1", "plugin").k == 3


def test_register_preset_rejects_shipped_name():
    with pytest.raises(InputError, match="already ships"):
        register_preset("mfec", "vae", {})


SHIPPED_PRESETS = [(algo, preset) for algo in registry.ALGORITHMS for preset in registry.list_presets(algo)]


@pytest.mark.parametrize(("algo", "preset"), SHIPPED_PRESETS)
def test_shipped_blocks_are_valid(algo, preset):
    for block in registry.read_preset(algo, preset)[1].keys() - {"paper"}:
        fallback = "FrozenLake-v1" if algo != "ddpg2016" else "BipedalWalker-v3"
        run_config = load_run_config(algo, {"atari": "ALE/Pong-v5", "default": fallback}.get(block, block), preset)
        assert run_config.block == block and {"n_timesteps", "policy"} <= run_config.config.keys()


def test_tuned_preset_sets_tuned_values():
    tuned = make("double_dqn", "ALE/Pong-v5", "tuned")
    assert (tuned.target_update_interval, tuned.exploration_final_eps) == (30_000, 0.01)
    assert tuned.run_metadata["protocol"]["epsilon"] == 0.001
    assert np.size(tuned.q_net.q_net[-1].bias.detach().numpy()) == 1
