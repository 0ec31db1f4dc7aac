"""Model files, checkpoint stores and run directories: encoding, trust, damage and format 1 runs."""

import json
import math
import pickle
import shutil
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule

from sb3_paper_algos import DQN2015, MFEC, Checkpointer, InputError, OUNoise, make
from sb3_paper_algos.experiments.models import load_model, load_stored_run_config
from sb3_paper_algos.experiments.run_directory import Run
from sb3_paper_algos.serialization.checkpoint_store import BLOCK_BYTES, CheckpointStore
from sb3_paper_algos.serialization.json_codec import Decoder, Encoder
from sb3_paper_algos.serialization.migrations import migrate_run_record
from tests.small_models import get_weights, is_bitwise_equal, make_small_model

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"


class MarkerPayload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def rewrite_member(path, name, change):
    with zipfile.ZipFile(path) as zipped:
        members = {member: zipped.read(member) for member in zipped.namelist()}
    with zipfile.ZipFile(path, "w") as zipped:
        for member, content in members.items():
            zipped.writestr(member, change(content) if member == name else content)


def test_json_codec_preserves_types_without_pickle():
    arrays = []
    values = [
        *(
            (1, [2.5, None], {3: "a", ":kind:": b"x"}),
            deque([{1, 2}], 5),
            np.float32(0.1),
            np.uint8(3),
            float("inf"),
            2**100,
        ),
        *(
            spaces.Dict(b=spaces.Discrete(3, start=-1), a=spaces.Box(-np.inf, 2, (2,))),
            spaces.MultiDiscrete([2, 3]),
            spaces.MultiBinary(2),
        ),
        *(
            th.nn.ELU,
            th.optim.AdamW,
            LinearSchedule(1, 0, 0.5),
            np.array([{"a": 1}, None]),
            th.arange(3),
            th.device("cpu"),
        ),
        *(OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1]), Path("logs"), 1 + 2j),
        *(np.float32, np.dtype(">i2"), np.datetime64("2015-02-26"), np.ones(2, [("x", "f4"), ("y", "u1", (2,))])),
        *(th.nn.Parameter(th.ones(1)), th.ones(1, requires_grad=True), th.ones(1, dtype=th.bfloat16)),
        *(spaces.Discrete(5, dtype=np.int32), TrainFreq(2, TrainFrequencyUnit.EPISODE), OUNoise((1, 1), sigma=0.5)),
    ]
    text = json.dumps(Encoder(lambda array: arrays.append(array) or len(arrays) - 1).encode(values))
    assert repr(Decoder(arrays.__getitem__, trust=False).decode(json.loads(text))) == repr(values)


@pytest.mark.parametrize("location", ["setting", "weights", "checkpoint", "replay"])
def test_pickled_payload_runs_only_with_trust(location, tmp_path):
    marker, model, path = tmp_path / "marker", make_small_model("dqn2015"), tmp_path / "model.zip"
    model.extra = MarkerPayload(marker) if location == "setting" else None
    model.save(path)
    if location == "weights":
        th.save(MarkerPayload(marker), tmp_path / "payload.pth")
        rewrite_member(path, "policy.pth", lambda _: (tmp_path / "payload.pth").read_bytes())
    CheckpointStore(tmp_path).write_checkpoint({"extra": MarkerPayload(marker)})
    (tmp_path / "replay.pkl").write_bytes(pickle.dumps(MarkerPayload(marker)))
    open_file = {
        "checkpoint": CheckpointStore(tmp_path).read_latest,
        "replay": lambda **trust: model.load_replay_buffer(tmp_path / "replay", **trust),
    }.get(location, lambda **trust: DQN2015.load(path, **trust))

    with pytest.raises(InputError, match="damaged" if location == "weights" else "--trust"):
        open_file()
    assert not marker.exists()
    if location in ("setting", "checkpoint"):
        open_file(trust=True)
        assert marker.exists()


def test_custom_objects_replace_values_without_unpickling(tmp_path):
    make_small_model("dqn2015", learning_rate=lambda _: 1e-3).save(tmp_path / "model")
    assert DQN2015.load(tmp_path / "model", custom_objects={"learning_rate": 0.0}).learning_rate == 0


def save_with_other_python_version(path, **settings):
    (model := make_small_model("dqn2015", **settings)).save(path)
    rewrite_member(path, "system_info.txt", lambda text: text.replace(b"Python: 3.", b"Python: 2."))
    return model


def test_bytecode_of_other_python_version_is_rejected(tmp_path):
    save_with_other_python_version(path := tmp_path / "model.zip", learning_rate=lambda _: 1e-3)
    with pytest.raises(InputError, match=r"model.zip: learning_rate: .* Python 2.\d+ compiled.*custom_objects"):
        DQN2015.load(path, trust=True)


def test_bytecode_of_other_python_version_can_be_replaced(tmp_path):
    model = save_with_other_python_version(path := tmp_path / "model.zip", learning_rate=lambda _: 1e-3)
    loaded = DQN2015.load(path, custom_objects={"learning_rate": lambda _: 1e-3})
    assert is_bitwise_equal(get_weights(loaded), get_weights(model))


def test_function_pickled_by_name_loads_in_other_python_version(tmp_path):
    save_with_other_python_version(path := tmp_path / "model.zip", learning_rate=math.sqrt)
    assert DQN2015.load(path, trust=True).learning_rate is math.sqrt


@pytest.fixture
def model_path(tmp_path):
    make_small_model("dqn2015").save(path := tmp_path / "model.zip")
    return path


def test_model_of_other_algorithm_is_rejected(model_path):
    with pytest.raises(InputError, match="holds a DQN2015, not a MFEC"):
        MFEC.load(model_path)


def test_model_of_newer_format_is_rejected(model_path):
    rewrite_member(model_path, "sb3_paper_algos.json", lambda content: content.replace(b'"format": 2', b'"format": 3'))
    with pytest.raises(InputError, match=r"model.zip: written in format 3 by a newer"):
        DQN2015.load(model_path)


def test_truncated_model_is_rejected(model_path):
    model_path.write_bytes(model_path.read_bytes()[:500])
    with pytest.raises(InputError, match=r"model.zip: damaged"):
        DQN2015.load(model_path)


def test_sb3_model_is_rejected(tmp_path):
    DQN("MlpPolicy", "CartPole-v1", buffer_size=1).save(path := tmp_path / "model.zip")
    with pytest.raises(InputError, match="the SB3 class that wrote it"):
        DQN2015.load(path)


def test_checkpoint_of_newer_format_is_rejected(tmp_path):
    (tmp_path / "checkpoint-1.json").write_text('{"format": 3, "hash": "", "state": {}}')
    with pytest.raises(InputError, match=r"checkpoint-1.json: written in format 3"):
        CheckpointStore(tmp_path).read_latest()


def test_failed_save_keeps_previous_file(tmp_path, monkeypatch):
    model = make_small_model("dqn2015")
    model.save(tmp_path / "model")
    saved_weights = get_weights(model)
    monkeypatch.setattr(th, "save", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.learn(20).save(tmp_path / "model")
    assert (
        is_bitwise_equal(saved_weights, get_weights(DQN2015.load(tmp_path / "model")))
        and len(list(tmp_path.iterdir())) == 1
    )


def test_checkpoint_replaces_only_changed_blocks(tmp_path):
    store, array = (
        CheckpointStore(tmp_path),
        np.random.default_rng(0).integers(256, size=5 * BLOCK_BYTES, dtype=np.uint8),
    )

    def list_blocks():
        return {(path.name, path.stat().st_ino) for path in (tmp_path / "blocks").iterdir()}

    store.write_checkpoint({"array": array})
    for block in range(5):
        before = list_blocks()
        array[block * BLOCK_BYTES] += 1
        store.write_checkpoint({"array": array})
        assert len(list_blocks() - before) == 1 and len(list_blocks()) == 6 and len(store.list_manifests()) == 2
        store = CheckpointStore(tmp_path)
        assert np.array_equal(store.read_latest()["array"], array)


FINISHED_RUNS = {"/".join(path.parts[-3:]): path for path in sorted(FIXTURE_DIRECTORY.glob("format-*/*/*"))}


@pytest.fixture(params=FINISHED_RUNS)
def finished_run(request, tmp_path):
    return shutil.copytree(FINISHED_RUNS[request.param], tmp_path / "run")


def test_finished_run_reproduces_stored_score(finished_run, cli):
    expected = json.loads((finished_run / "score.json").read_text())["returns"]
    _, output, _ = cli("evaluate", finished_run, "--json", "--episodes", 2)
    assert json.loads(output)["returns"] == pytest.approx(expected, rel=1e-3)


def test_finished_run_can_be_extended(finished_run, cli):
    step_count = Run.open(finished_run).record["steps"]
    assert f"from step {step_count:,}" in cli("resume", finished_run, "-n", step_count + 40)[1]
    assert load_model(Run.open(finished_run))[0].num_timesteps == step_count + 40


def test_format_1_ddpg_run_keeps_former_defaults(tmp_path, cli):
    run = shutil.copytree(FIXTURE_DIRECTORY / "format-1/ddpg2016/Pendulum-v1_2", tmp_path / "run")

    def has_former_defaults(model):
        group = model.critic.optimizer.param_groups[0]
        assert group["weight_decay"] and not group.get("decoupled_weight_decay")
        return (model.decay_form, model.target_statistics) == ("coupled", "soft")

    assert has_former_defaults(load_model(Run.open(run))[0])
    script_directory = shutil.copytree(run / "checkpoints", tmp_path / "script")
    config = Run.open(run).record["config"]
    for total in (120, 140):
        assert cli("resume", run, "-n", total)[0] == 0 and has_former_defaults(load_model(Run.open(run))[0])
        with pytest.warns(UserWarning, match="decay_form='coupled'"):
            assert has_former_defaults(
                make("ddpg2016", "Pendulum-v1", seed=0, **config).learn(total, Checkpointer(script_directory))
            )


def test_resumed_format_1_run_writes_format_2(tmp_path, cli):
    run = shutil.copytree(FIXTURE_DIRECTORY / "format-1/double_dqn/CartPole-v1_1", tmp_path / "run")
    steps = Run.open(run).record["steps"]
    cli("resume", run, "-n", steps + 8)
    with zipfile.ZipFile(run / "CartPole-v1.zip") as zipped:
        documents = [zipped.read("sb3_paper_algos.json"), (run / "run.json").read_bytes()]
    documents.append(CheckpointStore(run / "checkpoints").list_manifests()[0].read_bytes())
    assert [json.loads(document)["format"] for document in documents] == [2, 2, 2]
    assert f"from step {steps + 8:,}" in cli("resume", run, "-n", steps + 16)[1]


def test_format_1_checkpoint_compares_stored_settings(tmp_path):
    run = Run.open(shutil.copytree(FIXTURE_DIRECTORY / "format-1/double_dqn/CartPole-v1_1", tmp_path / "run"))
    model = make("double_dqn", "CartPole-v1", seed=run.record["seed"], **run.record["config"] | {"tau": 0.5})
    with pytest.raises(InputError, match=r"its tau is 1, not 0\.5"):
        model.learn(10**4, Checkpointer(run.checkpoint_directory))


@pytest.mark.parametrize(("version", "follow"), [(1, False), (2, True)])
def test_omitted_wrapper_default_depends_on_record_format(version, follow, tmp_path):
    record = json.loads((FIXTURE_DIRECTORY / "format-1/ddpg2016/Pendulum-v1_2/run.json").read_text()) | {
        "format": version
    }
    record["config"]["env_wrapper"] = [{"sb3_paper_algos.RenderedPixels": {}}]
    (tmp_path / "run.json").write_text(json.dumps(record))
    (wrapper,) = load_stored_run_config(Run.open(tmp_path), trust=False).config["env_wrapper"]
    assert wrapper == {"sb3_paper_algos.RenderedPixels": {"follow": follow}}


def test_format_1_record_takes_policy_from_note():
    note = "Its observations call for CnnPolicy."
    record = {"format": 1, "algo": "dqn2015", "config": {"policy": "MlpPolicy"}, "notes": [note]}
    assert migrate_run_record(record)["config"]["policy"] == "CnnPolicy"


def test_optimizer_kwargs_override_changes_only_hyperparameters(tmp_path):
    saved = DQN2015("MlpPolicy", "CartPole-v1", learning_starts=10).learn(50)
    saved.save(tmp_path / "model")
    loaded = DQN2015.load(tmp_path / "model", policy_kwargs={"optimizer_kwargs": {"eps": 0.5}})
    before, after = (model.policy.optimizer.state_dict() for model in (saved, loaded))
    assert after["param_groups"] == [before["param_groups"][0] | {"eps": 0.5}]
    th.testing.assert_close(after["state"], before["state"], atol=0, rtol=0)
