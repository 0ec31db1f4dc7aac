"""Scripts that call ``learn`` more than once with checkpoints in one directory."""

import signal
import socket
import warnings

import pytest
import torch as th
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback

from sb3_paper_algos import Checkpointer, InputError
from sb3_paper_algos.serialization.checkpoint_store import CheckpointStore
from tests.small_models import RandomEnv, get_weights, is_bitwise_equal, make_small_model

pytestmark = pytest.mark.filterwarnings("ignore:.*(made no update|epsilon)")


class SimulatedKill(Exception):
    pass


class StepCounter(BaseCallback):
    """Counts the steps of this execution only: a checkpoint stores none of its state."""

    def __init__(self, kill_step):
        super().__init__()
        self.kill_step, self.step_count = kill_step, 0

    def _on_step(self):
        self.step_count += 1
        if self.step_count == self.kill_step:
            raise SimulatedKill
        return True

    def get_state(self):
        return None

    def set_state(self, state):
        pass


def build_dqn(env=None):
    settings = {"buffer_size": 600, "update_route": "eager", "policy_kwargs": {"net_arch": []}}
    return make_small_model(
        "dqn2015", env, learning_rate=lambda progress_remaining: 1e-3 * progress_remaining, **settings
    )


def build_a2c():
    return A2C("MlpPolicy", "CartPole-v1", n_steps=25, seed=0, policy_kwargs={"net_arch": [4]})


def run_script(directory, build_model=build_dqn, kill_step=None, reset=False, shares_checkpointer=True, steps=100):
    """Call ``learn`` five times, raising at ``kill_step``. Returns the model and this execution's step count."""
    model, checkpointer, counter = build_model(), Checkpointer(directory, every_steps=50), StepCounter(kill_step)
    for _ in range(5):
        with checkpointer if shares_checkpointer else Checkpointer(directory, every_steps=50) as callback:
            model.learn(steps, [callback, counter], reset_num_timesteps=reset)
    return model, counter.step_count


@pytest.mark.parametrize(
    ("kill_step", "remaining_steps", "variant"),
    [
        (301, 200, {}),
        (380, 148, {"reset": True}),
        (380, 148, {"shares_checkpointer": False}),
        (301, 200, {"shares_checkpointer": False, "reset": True}),
        (380, 150, {"build_model": build_a2c}),
    ],
)
def test_rerun_of_five_calls_matches_uninterrupted_script(kill_step, remaining_steps, variant, tmp_path):
    expected, _ = run_script(tmp_path / "uninterrupted", **variant)
    with pytest.raises(SimulatedKill):
        run_script(tmp_path / "killed", kill_step=kill_step, **variant)
    with pytest.warns(UserWarning, match="earlier calls return at once"):
        actual, step_count = run_script(tmp_path / "killed", **variant)
    assert step_count == remaining_steps and is_bitwise_equal(get_weights(actual), get_weights(expected))
    assert actual.num_timesteps == expected.num_timesteps == (100 if variant.get("reset") else 500)


def test_rerun_with_other_calls_is_rejected_before_training(tmp_path):
    with pytest.raises(SimulatedKill):
        run_script(tmp_path, kill_step=301, reset=True)
    with pytest.raises(InputError, match="call 1 ran from step 0 to 100, not from 0 to 200"):
        run_script(tmp_path, kill_step=1, reset=True, steps=200)


def test_single_call_resumes_checkpoint_of_several_calls(tmp_path):
    with pytest.raises(SimulatedKill):
        run_script(tmp_path, kill_step=301)
    model = build_dqn().learn(320, Checkpointer(tmp_path))
    assert (model._num_timesteps_at_start, model.num_timesteps) == (300, 320)


def test_checkpoint_without_call_history_rejects_several_calls(tmp_path):
    with pytest.raises(SimulatedKill):
        run_script(tmp_path, kill_step=301)
    store = CheckpointStore(tmp_path)
    store.write_checkpoint(store.read_latest() | {"checkpointer": None})  # as in format 1
    with pytest.raises(InputError, match="does not record which `learn` call"):
        run_script(tmp_path, kill_step=1)


def test_total_below_checkpoint_step_is_rejected(tmp_path):
    build_dqn().learn(40, Checkpointer(tmp_path))
    with pytest.raises(InputError, match="end at step 20, but the checkpoint is at step 40"):
        build_dqn().learn(20, Checkpointer(tmp_path))


def test_rerun_accepts_last_rollout_beyond_total(tmp_path):
    expected, actual = (build_dqn().learn(38, Checkpointer(tmp_path)) for _ in range(2))
    assert actual.num_timesteps == 40 and is_bitwise_equal(get_weights(actual), get_weights(expected))


@pytest.mark.parametrize("reset", [False, True])
def test_second_checkpointer_rejects_model_ahead_of_checkpoint(reset, tmp_path):
    model = build_dqn().learn(40, Checkpointer(tmp_path)).learn(40, reset_num_timesteps=False)
    expected = get_weights(model)
    with pytest.raises(InputError, match="trained further than the checkpoint at step 40"):
        model.learn(40, Checkpointer(tmp_path), reset_num_timesteps=reset)
    assert is_bitwise_equal(get_weights(model), expected)


def test_second_checkpointer_keeps_changes_made_between_two_calls(tmp_path):
    model = build_dqn().learn(40, Checkpointer(tmp_path))
    model.gamma = 0.5
    model.learn(40, Checkpointer(tmp_path), reset_num_timesteps=False)
    assert (model.gamma, model.num_timesteps) == (0.5, 80)


def test_rejected_checkpoint_releases_lock_without_context_manager(tmp_path):
    build_dqn().learn(20, Checkpointer(tmp_path))
    rejected = Checkpointer(tmp_path)
    with pytest.raises(InputError):
        build_a2c().learn(50, rejected)
    assert build_dqn().learn(40, Checkpointer(tmp_path)).num_timesteps == 40


def test_two_checkpointers_restore_original_signal_handlers(tmp_path):
    expected = [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)]
    build_dqn().learn(4, [Checkpointer(tmp_path / "first"), Checkpointer(tmp_path / "second")])
    assert [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)] == expected


def test_uncapturable_state_causes_one_warning(tmp_path):
    env = RandomEnv()
    with (
        socket.socket() as env.connection,
        pytest.warns(UserWarning, match=r"cannot hold RandomEnv\.connection") as records,
    ):
        make_small_model("dqn2015", env).learn(40, Checkpointer(tmp_path, every_steps=8))
    assert sum("cannot hold" in str(warning.message) for warning in records) == 1


def replace_env(model, call_index):
    (env := RandomEnv(length=3 + call_index)).reset(seed=call_index)
    model.set_env(env)


def replace_optimizer(model, _):
    model.policy.optimizer = th.optim.Adam(model.q_net.parameters())


def append_layer(model, _):
    model.q_net.q_net.append(th.nn.LeakyReLU(0.5))


def run_changing_script(directory, change, kill_step=None, env=None):
    """Call ``change(model, call_index)`` between three ``learn`` calls."""
    model, counter = build_dqn(env), StepCounter(kill_step)
    with Checkpointer(directory, every_steps=8) as checkpointer:
        for call_index in range(3):
            if call_index:
                change(model, call_index)
            model.learn(24, [checkpointer, counter], reset_num_timesteps=False)
    return model


@pytest.mark.parametrize("change", [replace_env, replace_optimizer, append_layer])
def test_script_with_change_between_calls_resumes_exactly(change, tmp_path):
    with warnings.catch_warnings(record=True, action="always") as records:
        expected = get_weights(run_changing_script(tmp_path / "uninterrupted", change))
        with pytest.raises(SimulatedKill):
            run_changing_script(tmp_path / "killed", change, kill_step=60)
        assert is_bitwise_equal(get_weights(run_changing_script(tmp_path / "killed", change)), expected)
    assert not [record for record in records if "resume" in str(record.message)]


@pytest.mark.parametrize("change", [replace_env, replace_optimizer])
def test_code_between_skipped_calls_sees_checkpoint_weights(change, tmp_path):
    expected, observed_weights = get_weights(run_changing_script(tmp_path, change)), []
    with pytest.warns(UserWarning, match="sees the model of step 72"):
        run_changing_script(
            tmp_path, lambda model, index: (observed_weights.append(get_weights(model)), change(model, index))
        )
    assert is_bitwise_equal(observed_weights[0], expected)


def test_other_first_env_is_rejected_in_first_call(tmp_path):
    run_changing_script(tmp_path, replace_env)
    with pytest.raises(InputError, match=r"its length .* is 7, not 9"):
        run_changing_script(tmp_path, lambda *_: pytest.fail("the first call returned"), env=RandomEnv(length=9))


def test_other_later_env_is_rejected_before_training(tmp_path):
    run_changing_script(tmp_path, replace_env)
    with pytest.raises(InputError, match=r"its length .* is 5, not 7"):
        run_changing_script(tmp_path, lambda *_: None, kill_step=1)
