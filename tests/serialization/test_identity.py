"""A checkpoint resumes only the run that wrote it, and restores the changes made during that run."""

import threading
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium.wrappers import ClipReward, TransformReward
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, ConvertCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule

from sb3_paper_algos import DQN2015, Checkpointer, InputError
from sb3_paper_algos.serialization.identity import check_identity, describe_setting
from tests.small_models import (
    SMALL_SETTINGS,
    RandomEnv,
    get_weights,
    is_bitwise_equal,
    make_random_env,
    make_small_model,
)

CHANGE_STEP, STOP_STEP, TOTAL_STEPS = 20, 32, 48


class SimulatedKill(Exception):
    pass


class ChangeCallback(BaseCallback):
    """Changes the model once, before the checkpoint, so a resumed run gets the change only from there."""

    def __init__(self, change):
        super().__init__()
        self.change, self.rate = change, 0.01

    def _on_step(self):
        self.rate *= 0.95
        if self.num_timesteps == CHANGE_STEP:
            self.change(self.model, self)
        return True


class InterruptCallback(BaseCallback):
    def _on_step(self):
        if self.num_timesteps > STOP_STEP:
            raise SimulatedKill
        return True


def train_until_interrupted(model, directory, *callbacks):
    with pytest.raises(SimulatedKill), Checkpointer(directory, STOP_STEP) as checkpointer:
        model.learn(TOTAL_STEPS, [*callbacks, checkpointer, InterruptCallback()])


def resume_training(model, directory, *callbacks, trust=False):
    with Checkpointer(directory, trust=trust) as checkpointer:
        return model.learn(TOTAL_STEPS, [*callbacks, checkpointer])


def create_dqn(env=None, **settings):
    return make_small_model("dqn2015", env, **{"policy_kwargs": {"net_arch": [8]}} | settings)


def create_ppo(**settings):
    return PPO("MlpPolicy", RandomEnv(), **{"n_steps": 8, "batch_size": 8, "n_epochs": 1, "seed": 0} | settings)


class ScaledDQN(DQN2015):
    def __init__(self, *args, scale=1.0, **kwargs):
        self._scale, self.step_counts = scale, np.zeros(3)
        super().__init__(*args, **kwargs)

    def _on_step(self):
        self.step_counts[self.num_timesteps % 3] += self._scale
        super()._on_step()


def create_noise(sigma):
    return NormalActionNoise(np.zeros(2), np.full(2, sigma))


OTHER_RUNS = {
    "learning_rate": lambda variant: create_dqn(learning_rate=lambda progress: 0.1 * (progress > variant / 100)),
    "train_freq": lambda variant: create_dqn(train_freq=2 * variant),
    "policy_kwargs": lambda variant: create_dqn(
        policy_kwargs={"net_arch": [8], "activation_fn": (th.nn.ELU, th.nn.Tanh)[variant - 1]}
    ),
    "action_noise": lambda variant: make_small_model("ddpg2016", action_noise=create_noise(variant)),
    "scale": lambda variant: ScaledDQN("MlpPolicy", RandomEnv(), scale=variant, **SMALL_SETTINGS["dqn2015"]),
    "clip_range": lambda variant: create_ppo(clip_range=lambda progress: 0.1 * variant * progress),
    "env_kwargs": lambda variant: create_dqn(gym.make("CartPole-v1", sutton_barto_reward=variant == 1)),
    "max_episode_steps": lambda variant: create_dqn(gym.make("CartPole-v1", max_episode_steps=9 * variant)),
    "length": lambda variant: create_dqn(RandomEnv(length=5 * variant)),
    "max_reward": lambda variant: create_dqn(ClipReward(RandomEnv(), max_reward=variant)),
    "func": lambda variant: create_dqn(TransformReward(RandomEnv(), lambda reward: variant * reward)),
}


@pytest.mark.parametrize("name", OTHER_RUNS)
def test_checkpoint_requires_equal_setting(name, tmp_path):
    train_until_interrupted(OTHER_RUNS[name](1), tmp_path)
    model = OTHER_RUNS[name](2)
    initial_weights = get_weights(model)
    with pytest.raises(InputError, match=f"another run: its {name}"):
        resume_training(model, tmp_path)
    assert is_bitwise_equal(get_weights(model), initial_weights)
    assert resume_training(OTHER_RUNS[name](1), tmp_path).num_timesteps == TOTAL_STEPS


def test_setting_assigned_before_learn_changes_identity(tmp_path):
    train_until_interrupted(create_dqn(), tmp_path)
    model = create_dqn()
    model.gamma = 0.5
    with pytest.raises(InputError, match=r"its gamma is 0\.99, not 0\.5"):
        resume_training(model, tmp_path)


def test_logging_settings_may_change(tmp_path):
    train_until_interrupted(create_dqn(), tmp_path)
    model = resume_training(create_dqn(verbose=1, stats_window_size=3), tmp_path)
    assert (model.num_timesteps, model.verbose, len(model.ep_info_buffer)) == (TOTAL_STEPS, 1, 3)


def test_schedules_are_compared_by_values():
    def describe_schedule(schedule):
        return describe_setting("learning_rate", schedule)

    assert (
        describe_schedule(LinearSchedule(0.1, 0, 1))
        == describe_schedule(lambda progress: 0.1 * progress)
        != describe_schedule(0.1)
    )
    assert describe_schedule(lambda _: 0.1) == describe_schedule(0.1)


def test_bytecode_of_another_python_is_not_compared():
    current = describe_setting("func", lambda reward: reward + 1)
    check_identity({"func": "<lambda> with Python 2.7 code 00"}, {"func": current})
    with pytest.raises(InputError, match="its func"):
        check_identity({"func": describe_setting("func", lambda reward: reward + 2)}, {"func": current})


def make_assignment(**settings):
    return lambda model, _: [setattr(model, name, value) for name, value in settings.items()]


def assign_falling_schedule(model, _):
    model.lr_schedule = lambda progress: 0.1 * progress


def assign_schedule_of_callback(model, callback):
    model.lr_schedule = lambda _: callback.rate


def create_leaky_dqn():
    return create_dqn(policy_kwargs={"net_arch": [8], "activation_fn": th.nn.LeakyReLU})


CHANGES = {
    "gamma": (create_dqn, make_assignment(gamma=0.3)),
    "learning_rate": (create_dqn, make_assignment(learning_rate=0.05)),
    "train_freq": (create_dqn, make_assignment(train_freq=2)),
    "constant lr_schedule": (create_dqn, make_assignment(lr_schedule=lambda _: 0.05)),
    "falling lr_schedule": (create_dqn, assign_falling_schedule),
    "lr_schedule that reads a callback": (create_dqn, assign_schedule_of_callback),
    "frozen layer": (create_dqn, lambda model, _: model.q_net.q_net[0].requires_grad_(False)),
    "layer attribute": (create_leaky_dqn, lambda model, _: setattr(model.q_net.q_net[1], "negative_slope", 0.9)),
    "ddpg rates and noise": (
        lambda: make_small_model("ddpg2016"),
        make_assignment(learning_rate=0.02, actor_learning_rate=0.1, ou_sigma=0.9),
    ),
    "replaced noise": (
        lambda: make_small_model("ddpg2016"),
        lambda model, _: setattr(model, "action_noise", create_noise(0.5)),
    ),
    "ppo": (create_ppo, make_assignment(ent_coef=0.5, clip_range=lambda _: 0.001)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_callback_change_is_restored(name, tmp_path):
    create_model, change = CHANGES[name]
    expected = get_weights(create_model().learn(TOTAL_STEPS, ChangeCallback(change)))
    train_until_interrupted(create_model(), tmp_path, ChangeCallback(change))
    assert is_bitwise_equal(get_weights(resume_training(create_model(), tmp_path, ChangeCallback(change))), expected)


def test_change_is_restored_by_second_resume(tmp_path):
    train_until_interrupted(create_dqn(), tmp_path, ChangeCallback(make_assignment(gamma=0.3)))
    resume_training(create_dqn(), tmp_path)
    assert create_dqn().learn(TOTAL_STEPS + 8, Checkpointer(tmp_path)).gamma == 0.3


def test_change_at_training_start_is_not_applied_twice(tmp_path):
    class HalveGamma(InterruptCallback):
        def _on_training_start(self):
            self.model.gamma /= 2

        def _on_step(self):
            return True

    train_until_interrupted(create_dqn(gamma=0.8), tmp_path, HalveGamma())
    assert create_dqn(gamma=0.8).learn(TOTAL_STEPS, [Checkpointer(tmp_path), HalveGamma()]).gamma == 0.4


def test_script_schedule_requires_trust(tmp_path):
    model = create_dqn().learn(12)
    model.lr_schedule = lambda progress: 0.1 * progress
    with pytest.warns(UserWarning, match="need trust=True .* lr_schedule"):
        train_until_interrupted(model, tmp_path)
    with pytest.raises(InputError, match="trust"):
        resume_training(create_dqn(), tmp_path)
    assert resume_training(create_dqn(), tmp_path, trust=True).lr_schedule(0.5) == 0.05


UNRESTORABLE = {
    "hooks of policy.q_net": lambda model, _: model.q_net.register_forward_hook(lambda *_: None),
    "class of policy.q_net.q_net.1": lambda model, _: model.q_net.q_net.__setitem__(1, th.nn.Tanh()),
    "DQN2015.connection": lambda model, _: setattr(model, "connection", (step for step in range(3))),
}


@pytest.mark.parametrize("name", UNRESTORABLE)
def test_unrestorable_change_is_named_in_warnings(name, tmp_path):
    with pytest.warns(UserWarning, match=f"cannot restore.*{name}"):
        train_until_interrupted(create_dqn(), tmp_path, ChangeCallback(UNRESTORABLE[name]))
    with pytest.warns(UserWarning, match=f"does not hold.*{name}"):
        resume_training(create_dqn(), tmp_path)


def test_resume_requires_stored_optimizer_class(tmp_path):
    def use_sgd(model, _=None):
        model.policy.optimizer = th.optim.SGD(model.q_net.parameters(), 0.1)
        return model

    with pytest.warns(UserWarning, match="cannot restore the change of the class of policy.optimizer"):
        train_until_interrupted(create_dqn(), tmp_path, ChangeCallback(use_sgd))
    with pytest.raises(InputError, match=r"policy\.optimizer is a torch\.optim\.SGD"):
        resume_training(create_dqn(), tmp_path)
    assert resume_training(use_sgd(create_dqn()), tmp_path).num_timesteps == TOTAL_STEPS


def test_function_callback_closure_is_restored(tmp_path):
    def create_callback():
        call_count = 0

        def anneal_gamma(variables, _):
            nonlocal call_count
            call_count += 1
            variables["self"].gamma = 1 / call_count
            return True

        return ConvertCallback(anneal_gamma)

    train_until_interrupted(create_dqn(), tmp_path, create_callback())
    assert resume_training(create_dqn(), tmp_path, create_callback()).gamma == 1 / TOTAL_STEPS


def test_non_persistent_buffer_is_restored(tmp_path):
    def create_model():
        model = create_dqn()
        model.q_net.register_buffer("total", th.zeros(1), persistent=False)
        return model

    train_until_interrupted(create_model(), tmp_path, ChangeCallback(lambda model, _: model.q_net.total.add_(3)))
    assert resume_training(create_model(), tmp_path).q_net.total.item() == 3


def test_torch_scheduler_is_not_reported_as_replaced_method(tmp_path):
    change = ChangeCallback(lambda model, _: th.optim.lr_scheduler.StepLR(model.policy.optimizer, 5))
    with warnings.catch_warnings(action="error"):
        train_until_interrupted(create_dqn(), tmp_path, change)


def replace_env(model, _):
    model.set_env(RandomEnv(length=3), force_reset=False)
    model.env.reset()


def add_wrapper(model, _):
    model.env.envs[0] = ClipReward(model.env.envs[0], max_reward=1)


def add_parameter_group(model, _):
    optimizer = model.policy.optimizer
    optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (replace_env, "must start in an env like the one given to set_env"),
        (add_wrapper, "the change of the env wrappers: ClipReward"),
        (add_parameter_group, "cannot restore the change of the parameter groups of policy.optimizer"),
    ],
)
def test_checkpoint_warns_about_callback_change_that_prevents_resume(change, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        train_until_interrupted(create_dqn(), tmp_path, ChangeCallback(change))


def test_subclass_attributes_are_restored(tmp_path):
    def create_model():
        model = ScaledDQN("MlpPolicy", RandomEnv(), seed=0, **SMALL_SETTINGS["dqn2015"])
        model.lock, model.first_count = threading.Lock(), model.step_counts[:1]
        return model

    train_until_interrupted(create_model(), tmp_path)
    model = resume_training(create_model(), tmp_path)
    assert model.step_counts.tolist() == [16, 16, 16] and model.first_count.tolist() == [16]


@pytest.mark.parametrize("algo", ["dqn2015", "sac"])
def test_sb3_callbacks_resume_without_warning(algo, tmp_path):
    def create_run():
        env = make_random_env("ddpg2016" if algo == "sac" else algo)
        evaluation = EvalCallback(
            Monitor(make_random_env("ddpg2016" if algo == "sac" else algo)), None, None, 1, 10, verbose=0
        )
        settings = {"learning_starts": 30, "batch_size": 4, "buffer_size": 99, "policy_kwargs": {"net_arch": [4]}}
        model = SAC("MlpPolicy", env, **settings) if algo == "sac" else create_dqn(env, exploration_steps=10)
        return model, tmp_path / "checkpoints", evaluation, CheckpointCallback(30, tmp_path / "models")

    with warnings.catch_warnings(action="error"):
        train_until_interrupted(*create_run())
        resume_training(*(run := create_run()))
    assert run[2].n_calls == TOTAL_STEPS
