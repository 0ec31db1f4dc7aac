import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml
from torch import nn

from sb3_paper_algos import DDPG2016, NatureAtari, make, register_preset
from sb3_paper_algos.errors import InputError
from sb3_paper_algos.presets import provenance, registry
from sb3_paper_algos.presets.paper_block import parse_paper_block, read_paper_block
from sb3_paper_algos.presets.provenance import STANDING_PREFIX, find_reference, list_paper_deviations, read_departures
from sb3_paper_algos.presets.run_config import load_run_config
from sb3_paper_algos.settings import get_init_parameters

PONG, MAZE = "ALE/Pong-v5", "PaperMaze-Small-v0"
DOMAIN_ENVS = dict.fromkeys(registry.ALGORITHMS, PONG) | {"ddpg2016": "Hopper-v5", "dsr": MAZE}
DEFAULT_REFERENCES = [(algo, read_paper_block(algo).papers_preset) for algo in registry.ALGORITHMS]
REFERENCES = [
    (algo, preset)
    for algo in registry.ALGORITHMS
    for preset in registry.list_presets(algo)
    if read_paper_block(algo, preset).in_the_paper or (preset == "default" and algo != "dsr")
]


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def list_changes(run_config):
    return [departure for departure in list_paper_deviations(run_config) if not departure.startswith(STANDING_PREFIX)]


def read_preset_rows(cli, *arguments):
    """Return the non-empty cells of each row that ``sb3-paper presets`` prints, by setting name."""
    code, output, _ = cli("presets", *arguments)
    assert code == 0
    return {key: cells for key, *cells in (re.split(r"\s{2,}", line) for line in output.splitlines())}


@pytest.mark.parametrize(("algo", "preset"), REFERENCES)
def test_reference_preset_lists_only_standing_departures(algo, preset):
    run_config = load_run_config(algo, DOMAIN_ENVS[algo], preset)
    assert list_paper_deviations(run_config) != []
    assert list_changes(run_config) == []


@pytest.mark.parametrize(("algo", "preset"), REFERENCES)
def test_reference_values_have_sources(algo, preset):
    reference = find_reference(load_run_config(algo, DOMAIN_ENVS[algo], preset))
    unsourced = [
        key
        for key, value in reference.values.items()
        if value is not None
        and (key not in reference.sources or reference.sources[key].values[reference.sources[key].kind] != value)
    ]
    assert unsourced == []


@pytest.mark.parametrize(("algo", "preset"), REFERENCES)
def test_sources_name_existing_settings(algo, preset):
    values = provenance.get_audited_values(load_run_config(algo, DOMAIN_ENVS[algo], preset))
    inherited_by_a3c = {"ent_coef", "vf_coef"} if algo == "async_q" else set()
    assert read_paper_block(algo, preset).sources.keys() - values.keys() == inherited_by_a3c


@pytest.mark.parametrize(("algo", "preset"), DEFAULT_REFERENCES)
def test_reference_preset_equals_class_defaults(algo, preset):
    settings = load_run_config(algo, DOMAIN_ENVS[algo], preset).settings
    if algo == "dsr":
        del settings["policy_kwargs"]  # the padding of the authors' code
    expected = {
        name: parameter.default for name, parameter in get_init_parameters(registry.get_algorithm_class(algo)).items()
    }
    expected |= {"actor_learning_rate": 1e-4, "critic_learning_rate": 1e-3}
    expected |= {"learning_rate": "lin_0.0007"} if algo.startswith(("async", "a3c")) else {}
    assert settings == {name: expected[name] for name in settings}


@pytest.mark.parametrize(
    ("algo", "overrides", "expected"),
    [
        ("dqn2015", {"n_timesteps": 1000, "verbose": 1}, "n_timesteps: 1000 (paper: 50000000)"),
        ("dqn2015", {"sticky_actions": 0.25}, "sticky_actions: 0.25 (authors' code: 0.0)"),
        ("dqn2015", {"exploration_starts": 7}, "exploration_starts: 7 (paper: 0)"),
        ("dqn2015", {"max_grad_norm": 10}, "max_grad_norm: 10.0 (default: not set)"),
        ("double_dqn", {"target_update_unit": "updates"}, "target_update_unit: updates (paper: steps)"),
        ("dqn2013", {"gamma": 0.95}, "gamma: 0.95 (our choice: 0.99)"),
        ("a3c", {"n_workers": 4}, "n_workers: 4 (secondary source: 16)"),
        ("ddpg2016", {"decay_form": "coupled"}, "decay_form: coupled (our choice: decoupled)"),
    ],
)
def test_departure_names_source_of_reference_value(algo, overrides, expected):
    assert list_changes(load_run_config(algo, DOMAIN_ENVS[algo]).with_overrides(overrides)) == [expected]


def test_default_target_update_unit_is_standing_departure():
    expected = f"{STANDING_PREFIX}target_update_unit: steps (paper: updates)"
    assert any(departure.startswith(expected) for departure in list_paper_deviations(load_run_config("dqn2015", PONG)))


def test_paper_target_update_unit_is_not_departure():
    run_config = load_run_config("dqn2015", PONG).with_overrides({"target_update_unit": "updates"})
    assert [departure for departure in list_paper_deviations(run_config) if "target_update_unit" in departure] == []


def test_same_named_wrapper_subclass_is_departure():
    subclass = type("NatureAtari", (NatureAtari,), {})
    changes = list_changes(load_run_config("dqn2015", PONG).with_overrides({"env_wrapper": [subclass]}))
    assert [departure.partition(":")[0] for departure in changes] == ["env_wrapper"]


def test_domain_departures_are_omitted_for_other_envs():
    in_domain, out_of_domain = (
        " ".join(list_paper_deviations(load_run_config("dqn2015", env))) for env in (PONG, "CartPole-v1")
    )
    assert "frame cap" in in_domain and "frame cap" not in out_of_domain


@pytest.mark.parametrize(
    ("env_id", "preset", "is_listed"),
    [("Pendulum-v1", None, True), ("Pendulum-v1", "lstm", False), ("CartPole-v1", None, False)],
)
def test_a3c_without_lstm_is_departure_for_continuous_actions(env_id, preset, is_listed):
    departures = [
        departure
        for departure in list_paper_deviations(load_run_config("a3c", env_id, preset))
        if "lstm_units" in departure
    ]
    assert ["lstm_units: not set (secondary source: 128)" in departure for departure in departures] == [
        True
    ] * is_listed


def test_dsr_paper_preset_uses_released_padding():
    model = make("dsr", MAZE, "paper", buffer_size=10)
    convolutions = [layer for layer in model.q_net.features_extractor.modules() if isinstance(layer, nn.Conv2d)]
    assert [layer.padding for layer in convolutions] == [(1, 1), (0, 0), (0, 0)]


def test_dsr_paper_preset_uses_released_evaluation_epsilon():
    assert load_run_config("dsr", MAZE, "paper").protocol["epsilon"] == 0.05


def test_dsr_default_preset_lists_greedy_evaluation():
    assert "evaluation epsilon: 0.0 (authors' code: 0.05)" in list_paper_deviations(load_run_config("dsr", MAZE))


def test_ddpg_cnn_policy_keeps_class_defaults():
    space = gym.spaces.Box(0, 255, (9, 8, 8), np.uint8)
    env = gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda _: space.low, space)
    model = DDPG2016("CnnPolicy", env, buffer_size=10)
    assert model.batch_size == 64
    assert any(isinstance(layer, nn.BatchNorm1d) for layer in model.actor.modules())


def test_ddpg_pixels_preset_sets_pixel_values():
    settings = load_run_config("ddpg2016", "Hopper-v5", "pixels").settings
    assert (settings["batch_size"], settings["batch_norm"]) == (16, False)


def test_format_1_departures_get_corrected_sources():
    record = json.loads((Path(__file__).parents[1] / "fixtures/format-1/gorila/CartPole-v1_1/run.json").read_text())
    departures = read_departures(record)
    assert {"learning_rate: lin_0.1 (our choice: 0.01)", "n_workers: 1 (secondary source: 100)"} <= set(departures)
    assert len(departures) == len(record["departures"]) and "paper" not in " ".join(departures)


def test_format_1_departure_equal_to_paper_value_is_dropped():
    departures = ["target_update_unit: updates (paper: steps)", "gamma: 0.9 (paper: 0.99)"]
    assert read_departures({"algo": "dqn2015", "departures": departures}) == departures[1:]


@pytest.mark.parametrize(("algo", "env_id"), [("dqn2015", PONG), ("dqn2013", "CartPole-v1")])
def test_current_record_is_read_unchanged(algo, env_id):
    departures = list_paper_deviations(load_run_config(algo, env_id).with_overrides({"gamma": 0.5, "batch_size": 2}))
    assert read_departures({"algo": algo, "departures": departures}) == departures


@pytest.mark.parametrize(("overrides", "is_comparable"), [({}, True), ({"gamma": 0.9}, False)])
def test_report_lists_standing_departures_without_affecting_comparability(cli, tmp_path, overrides, is_comparable):
    run_config = load_run_config("dqn2015", PONG).with_overrides(overrides)
    run_directory = tmp_path / "dqn2015" / "run_1"
    run_directory.mkdir(parents=True)
    record = {"format": 1, "algo": "dqn2015", "env": PONG, "config": run_config.config, "protocol": run_config.protocol}
    record |= {"finished": True, "steps": 50_000_000, "departures": list_paper_deviations(run_config)}
    (run_directory / "run.json").write_text(json.dumps(record))
    score = {"mean_return": 19.0, "protocol": {"episodes": 30, "max_frames": 18_000}}
    (run_directory / "score.json").write_text(json.dumps(score))
    assert cli("report", tmp_path)[0] == 0
    page = (tmp_path / "report.html").read_text()
    assert "target_update_unit: steps (paper: updates)" in page
    assert ("Not comparable" not in page) == is_comparable


def test_presets_command_lists_every_preset(cli):
    rows = [line.split()[:2] for line in cli("presets")[1].splitlines()]
    assert ["dqn2015", "bn_elu"] in rows and ["td3", "default"] in rows


@pytest.mark.parametrize(
    ("arguments", "key", "expected"),
    [
        (["double_dqn"], "buffer_size", ["1000000", "steps", "paper", "Nature Extended Data Table 1"]),
        (["dqn2015"], "loss_reduction", ["sum", "authors' code"]),
        (["gorila"], "n_workers", ["100", "bundles", "secondary source", "reading notes"]),
        (["ddpg2016", "--env", "Pendulum-v1"], "gamma", ["0.98", "per step", "our choice", "paper: 0.99"]),
        (["dsr", "--preset", "paper"], "evaluation epsilon", ["0.05", "probability", "authors' code"]),
        (["dqn"], "learning_starts", ["100000", "secondary source", "RL Zoo's tuning"]),
    ],
)
def test_presets_command_prints_value_source(cli, arguments, key, expected):
    assert read_preset_rows(cli, "--algo", *arguments)[key] == expected


def test_presets_command_prints_standing_departures(cli):
    assert f"  {STANDING_PREFIX}target_update_unit: steps" in cli("presets", "--algo", "dqn2015")[1]


def test_two_item_source_entry_states_no_source(cli):
    paper = {"in_the_paper": True, "sources": {"k": ["entries", "my table"]}}
    register_preset("mfec", "mine", {"paper": paper, "atari": registry.read_preset("mfec")[1]["atari"] | {"k": 3}})
    rows = read_preset_rows(cli, "--algo", "mfec", "--preset", "mine")
    assert rows["k"] == ["3", "entries", "source not stated", "my table"]


def test_changed_value_of_registered_reference_does_not_inherit_source(cli):
    block = registry.read_preset("mfec")[1]["atari"] | {"k": 3}
    register_preset("mfec", "mine", {"paper": {"in_the_paper": True}, "atari": block})
    rows = read_preset_rows(cli, "--algo", "mfec", "--preset", "mine")
    assert rows["k"] == ["3", "entries", "source not stated", "paper: 11"]


def test_shipped_paper_blocks_parse_equally_with_rl_zoo_loader():
    paths = sorted(registry.CONFIG_DIRECTORY.glob("*.yml"))
    assert len(paths) > 25
    for path in paths:
        algo, _, preset = path.stem.partition("-")
        assert parse_paper_block(yaml.safe_load(path.read_text())) == read_paper_block(algo, preset or None)


def test_null_paper_block_key_takes_default():
    assert parse_paper_block({"paper": {"summary": None, "sources": None}}) == parse_paper_block({})


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("[summary]", "paper must be a mapping"),
        ("{sorces: {}}", "paper: unknown key 'sorces'; did you mean 'sources'"),
        ("{domain: Doom}", "paper: domain must be 'Atari' or"),
        ("{departures: none}", "paper: departures must be a list"),
        ("{sources_as_in: dqn2016}", "paper: sources_as_in: unknown algorithm 'dqn2016'"),
        ("{sources: {gamma: paper}}", "paper: sources: gamma must be a mapping"),
        ("{sources: {gamma: {note: x}}}", "paper: sources: gamma: the key 'source' is missing"),
        ("{sources: {gamma: {source: blog}}}", "paper: sources: gamma: source must be 'paper' or"),
        ("{sources: {gamma: {source: paper, paper: 1}}}", "paper: sources: gamma: paper: 1 conflicts"),
    ],
)
def test_malformed_paper_block_is_rejected(tmp_path, block, message):
    path = tmp_path / "mine.yml"
    path.write_text(f"paper: {block}\ndefault: {{policy: MlpPolicy}}")
    with pytest.raises(InputError, match=re.escape(f"mine.yml: {message}")):
        make("dqn2015", "CartPole-v1", conf=path)
