"""Two fine-tuning runs from different model files are different runs."""

import warnings

import pytest

from sb3_paper_algos import DQN2015, Checkpointer, InputError
from tests.small_models import RandomEnv, get_weights, is_bitwise_equal, make_small_model


@pytest.fixture
def fine_tune(tmp_path):
    for seed in (0, 1):
        make_small_model("dqn2015", seed=seed).save(tmp_path / f"model{seed}")

    def run_fine_tuning(seed, total_steps):
        model = DQN2015.load(tmp_path / f"model{seed}", RandomEnv(), seed=0)
        return model.learn(total_steps, Checkpointer(tmp_path / "checkpoints"))

    return run_fine_tuning


def test_finished_run_from_other_weights_is_rejected(fine_tune):
    fine_tune(0, 24)
    with pytest.raises(InputError, match="started from loaded weights"):
        fine_tune(1, 24)


def test_unfinished_run_from_other_weights_is_reported(fine_tune):
    fine_tune(0, 24)
    with pytest.warns(UserWarning, match="started from loaded weights"):
        fine_tune(1, 32)


def test_run_from_same_weights_resumes(fine_tune):
    expected = get_weights(fine_tune(0, 24))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*started from")
        assert is_bitwise_equal(get_weights(fine_tune(0, 24)), expected)
