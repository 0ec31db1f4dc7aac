"""Each class declares its saved fields, under stored names that are independent of its attribute names."""

import gc
import inspect
import shutil

import numpy as np
import pytest
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_paper_algos import DQN2015, MFEC, Checkpointer, InputError, Replay
from sb3_paper_algos.base.algorithm import PaperAlgorithm
from sb3_paper_algos.experiments.models import load_stored_run_config
from sb3_paper_algos.experiments.run_directory import Run
from sb3_paper_algos.presets import registry
from sb3_paper_algos.presets.factory import build_model
from sb3_paper_algos.serialization.archive import read_archive, write_archive
from sb3_paper_algos.serialization.checkpoint_store import CheckpointStore
from sb3_paper_algos.serialization.model_file import get_fields
from sb3_paper_algos.settings import get_init_parameters, get_package_base_class
from sb3_paper_algos.stateful import Stateful, get_extra_attributes
from tests.fixtures.write_fixtures import FIXTURE_DIRECTORY, STOP_STEP
from tests.small_models import IMAGE_SPACE, VECTOR_SPACE, RandomEnv, make_small_model

SB3_MODEL_ATTRIBUTES = {*get_init_parameters(OffPolicyAlgorithm), *OffPolicyAlgorithm._excluded_save_params(None)}


def find_undeclared_attributes(instance):
    names = get_extra_attributes(instance).keys()
    if isinstance(instance, PaperAlgorithm):
        return (
            names - SB3_MODEL_ATTRIBUTES - {*get_init_parameters(type(instance)), *get_fields(type(instance)).values()}
        )
    return names - {*vars(ConvertCallback(None)), "model"} if hasattr(instance, "on_step") else set(names)


def list_stateful_objects(root):
    """Return the package's ``Stateful`` objects that ``root`` reaches through containers and other such objects."""
    visited, pending = {}, [root]
    while pending:
        value = pending.pop()
        if id(value) not in visited and isinstance(value, Stateful | dict | list | tuple):
            visited[id(value)] = value
            pending += vars(value).values() if isinstance(value, Stateful) else gc.get_referents(value)
    return [
        value
        for value in visited.values()
        if isinstance(value, Stateful) and get_package_base_class(type(value)) is type(value)
    ]


def assert_declared(*roots):
    objects = list_stateful_objects(roots)
    assert objects and not {
        f"{type(item).__name__}.{name}" for item in objects for name in find_undeclared_attributes(item)
    }


@pytest.mark.parametrize("algo", registry.ALGORITHMS)
def test_algorithm_attributes_are_declared(algo, tmp_path):
    model = make_small_model(algo).learn(24, Checkpointer(tmp_path))
    model.predict(VECTOR_SPACE.sample())
    assert_declared(
        model, [table.neighbor_cache for table in getattr(getattr(model.policy, "tables", None), "tables", [])]
    )
    assert vars(type(model))["stored_name"]
    changes = CheckpointStore(tmp_path).read_latest()["changes"]  # it would store layer attributes by their names
    assert [name for name in changes if changes[name]] in (["optimizer_classes"], [])


@pytest.mark.parametrize("algo", ["dqn2015", "mfec"])
def test_image_algorithm_attributes_are_declared(algo, tmp_path):
    assert_declared(make_small_model(algo, RandomEnv(IMAGE_SPACE), "CnnPolicy").learn(8, Checkpointer(tmp_path)))
    assert not CheckpointStore(tmp_path).read_latest()["changes"]["layer_attributes"]


def test_cli_run_attributes_are_declared(cli, tmp_path, monkeypatch):
    runs = []
    monkeypatch.setattr(Checkpointer, "save", lambda self: runs.append([self.model, self.locals["callback"].callbacks]))
    cli(
        "train",
        "--algo",
        "mfec",
        "--env",
        "CartPole-v1",
        "-n",
        20,
        "--eval-freq",
        10,
        "--eval-episodes",
        1,
        "-f",
        tmp_path,
    )
    assert_declared(runs)
    assert len([item for item in list_stateful_objects(runs) if hasattr(item, "on_step")]) == 2


def test_vae_pretraining_resumes_from_declared_state(tmp_path):
    def create_model():
        space = type(IMAGE_SPACE)(0, 255, (1, 84, 84), np.uint8)
        return MFEC(
            "CnnPolicy", RandomEnv(space), embedding="vae", vae_steps=8, vae_updates=1, vae_batch_size=2, seed=0
        )

    stopped = create_model().learn(4, Checkpointer(tmp_path))
    assert_declared(stopped)
    resumed = create_model().learn(6, Checkpointer(tmp_path))
    assert resumed._pretraining.observation_count == 6
    assert np.array_equal(resumed._pretraining.observations[:4], stopped._pretraining.observations[:4])


def rename_attribute(monkeypatch, cls, old_name, new_name):
    """Edit the source of the class's methods and declaration, as a refactoring would."""
    for member in vars(cls).values():
        if inspect.isfunction(member) and old_name in inspect.unwrap(member).__code__.co_names:
            function = inspect.unwrap(member)
            names = tuple(new_name if item == old_name else item for item in function.__code__.co_names)
            monkeypatch.setattr(function, "__code__", function.__code__.replace(co_names=names))
    fields = {name: new_name if item == old_name else item for name, item in cls.saved_fields.items()}
    monkeypatch.setattr(cls, "saved_fields", fields)


@pytest.mark.parametrize("format_directory", sorted(FIXTURE_DIRECTORY.iterdir()), ids=lambda path: path.name)
def test_renamed_private_attribute_is_restored_from_older_files(format_directory, tmp_path, monkeypatch):
    shutil.unpack_archive(format_directory / "double_dqn.tar.xz", tmp_path)
    rename_attribute(monkeypatch, DQN2015, "_target_update_counter", "_renamed_counter")
    loaded = registry.get_algorithm_class("double_dqn").load(tmp_path / "model.zip")
    run = Run.open(tmp_path / "run")
    resumed = build_model(load_stored_run_config(run, trust=False), run.record["seed"])
    resumed.learn(STOP_STEP + 4, Checkpointer(run.checkpoint_directory))
    assert (loaded._renamed_counter, resumed._renamed_counter) == (STOP_STEP, STOP_STEP + 4)
    assert not hasattr(loaded, "_target_update_counter") and not hasattr(resumed, "_target_update_counter")


def remove_field(fields, name):
    del fields[name]
    return f"lacks the field '{name}'"


def add_field(fields, _):
    fields["surplus"] = 1
    return "unknown field 'surplus'"


@pytest.mark.parametrize("edit", [remove_field, add_field])
@pytest.mark.parametrize(("section", "name"), [("fields", "target_update_counter"), ("settings", "gamma")])
def test_model_file_with_other_fields_is_rejected(edit, section, name, tmp_path):
    make_small_model("dqn2015").save(path := tmp_path / "model.zip")
    message = edit((archive := read_archive(path)).data[section], name)
    write_archive(path, archive)
    with pytest.raises(InputError, match=f"model.zip: {section}: .*{message}"):
        DQN2015.load(path)


@pytest.mark.parametrize("edit", [remove_field, add_field])
@pytest.mark.parametrize(
    ("get_fields", "name"),
    [
        (lambda state: state, "logs"),
        (lambda state: state["model"]["fields"]["held_out_states"], "observations"),
        (lambda state: state["replay"]["fields"]["observation_stores"][""], "observations"),
    ],
    ids=["run", "member of the model", "replay store"],
)
def test_checkpoint_with_other_fields_is_rejected_before_restoration(edit, get_fields, name, tmp_path):
    make_small_model("dqn2015").learn(4, Checkpointer(tmp_path))
    message = edit(get_fields(state := (store := CheckpointStore(tmp_path)).read_latest()), name)
    store.write_checkpoint(state)
    with pytest.raises(InputError, match=message):
        (model := make_small_model("dqn2015")).learn(8, Checkpointer(tmp_path))
    assert model.num_timesteps == model.replay_buffer.size() == 0


class CountingReplay(Replay):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.add_counts = np.zeros(self.buffer_size)

    def add(self, *args):
        self.add_counts[self.pos] += 1
        super().add(*args)


def test_replay_subclass_attributes_are_restored(tmp_path):
    def create_model():
        return make_small_model("dqn2015", replay_buffer_class=CountingReplay, buffer_size=3)

    create_model().learn(4, Checkpointer(tmp_path / "checkpoints")).save_replay_buffer(tmp_path / "replay")
    (loaded := create_model()).load_replay_buffer(tmp_path / "replay")
    assert loaded.replay_buffer.add_counts.tolist() == [2, 1, 1]
    assert create_model().learn(8, Checkpointer(tmp_path / "checkpoints")).replay_buffer.add_counts.tolist() == [
        3,
        3,
        2,
    ]
