"""Files of every format restore the state that the writing version had in memory."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import optuna
import pytest

from sb3_paper_algos.experiments.models import load_stored_run_config
from sb3_paper_algos.experiments.run_directory import Run
from sb3_paper_algos.presets import registry
from sb3_paper_algos.presets.factory import build_model
from sb3_paper_algos.tuning.storage import StudyStorage
from tests.fixtures.live_state import (
    observe_rollouts,
    read_model_state,
    read_replay_state,
    read_run_state,
    read_weights,
)
from tests.fixtures.write_fixtures import FIXTURE_DIRECTORY, RUN_ARGUMENTS, STOP_STEP, STUDY_ARGUMENTS, STUDY_TRIALS

FORMATS = sorted(path.name for path in FIXTURE_DIRECTORY.glob("format-*"))
pytestmark = pytest.mark.parametrize("format_name", FORMATS)


@pytest.fixture
def unpack_fixture(format_name, tmp_path, monkeypatch):
    """Extracts a fixture into the current directory, which is a temporary one."""
    monkeypatch.chdir(tmp_path)
    return lambda name: shutil.unpack_archive(FIXTURE_DIRECTORY / format_name / f"{name}.tar.xz", tmp_path)


def load_arrays(path, prefixes=""):
    with np.load(path) as arrays:
        return {key: arrays[key] for key in arrays if key.startswith(prefixes)}


def assert_identical(actual, expected):
    """``actual`` may have more keys: a later version may have more state."""
    assert expected and not expected.keys() - actual.keys()
    for key, array in expected.items():
        np.testing.assert_array_equal(actual[key], array, err_msg=key, strict=True)


def test_fixtures_cover_all_algorithms(format_name):
    names = {path.name.removesuffix(".tar.xz") for path in (FIXTURE_DIRECTORY / format_name).iterdir()}
    assert names == {*registry.ALGORITHMS, "study"}


@pytest.mark.parametrize("algo", RUN_ARGUMENTS)
def test_stopped_run_resumes_exactly(algo, format_name, unpack_fixture, cli):
    unpack_fixture(algo)
    restored_states, models = [], []

    def record_first_state(checkpointer):
        if not restored_states:
            restored_states.append(read_run_state(checkpointer, Path("run")))
            models.append(checkpointer.model)

    with observe_rollouts(record_first_state):
        code, output, errors = cli("resume", "run")
    assert code == 0 and f"from step {STOP_STEP}" in output, errors
    assert_identical(restored_states[0], load_arrays("state.npz"))

    actual, expected = read_weights(models[0]), load_arrays("final_weights.npz")
    if (format_name, algo) == ("format-1", "ddpg2016"):
        # With target_statistics="batch", no update reads or moves these; the writing version moved them.
        frozen = [key for key in expected if re.search(r"_target\..*(running_|num_batches_tracked)", key)]
        expected |= {key: restored_states[0][key] for key in frozen}
    assert actual.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_allclose(actual[key], array, rtol=1e-4, atol=1e-5, err_msg=key)


@pytest.mark.parametrize("algo", RUN_ARGUMENTS)
def test_saved_model_restores_model_state(algo, unpack_fixture):
    unpack_fixture(algo)
    model = registry.get_algorithm_class(algo).load("model.zip")
    assert_identical(read_model_state(model), load_arrays("state.npz", ("weights/", "optimizers/", "counters/")))


@pytest.mark.parametrize("algo", ["dqn2015", "double_dqn", "ddpg2016"])
def test_saved_replay_buffer_restores_every_transition(algo, unpack_fixture):
    unpack_fixture(algo)
    model = build_model(load_stored_run_config(Run.open(Path("run")), trust=False), seed=0)
    model.load_replay_buffer("replay.pkl")
    assert_identical(read_replay_state(model.replay_buffer), load_arrays("state.npz", "replay/"))


def test_unfinished_study_continues_from_stored_trials(unpack_fixture, cli):
    unpack_fixture("study")
    (journal,) = Path("logs").glob("tuning/*/study.log")

    def read_trials():
        study = optuna.load_study(study_name=journal.parent.name, storage=StudyStorage(str(journal)).backend)
        return [(trial.state, trial.params, trial.value, json.dumps(trial.user_attrs)) for trial in study.trials]

    expected = read_trials()
    code, _, errors = cli(*STUDY_ARGUMENTS.split(), "--n-trials", STUDY_TRIALS + 1)
    assert code == 0, errors
    *stored_trials, (state, *_) = read_trials()
    assert len(expected) == STUDY_TRIALS and stored_trials == expected and state.is_finished()
