"""A user's changes to a model take effect, and the model stays traced where possible."""

import threading

import numpy as np
import pytest
import torch as th
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from sb3_paper_algos import DQN2015, Adam, InputError, make
from sb3_paper_algos.algorithms.mfec.episodic_memory import EpisodicMemory
from sb3_paper_algos.algorithms.mfec.policies import TABLE_LOCK
from sb3_paper_algos.tracing import traced_function
from sb3_paper_algos.tracing.tracer import OpTracer
from tests.small_models import (
    SMALL_SETTINGS,
    RandomEnv,
    get_traced_functions,
    get_weights,
    is_bitwise_equal,
    make_small_model,
)

OBS = np.float32([[0.5, -1, 0.2]])


def learn_with_change(algo, change, mode="auto", steps=60, **settings):
    """``change(model)`` is called at every step."""
    model = make_small_model(algo, update_route=mode, device="cpu", **settings)
    return model.learn(steps, lambda *_: (change(model), True)[1])


@pytest.mark.parametrize(
    ("algo", "name"),
    [
        *(("a3c", "ent_coef"), ("a3c", "vf_coef"), ("a3c", "max_grad_norm"), ("dsr", "gamma")),
        *(("dqn2015", "gamma"), ("dqn2015", "max_grad_norm"), ("dqn2015", "learning_rate")),
        *(("ddpg2016", name) for name in ("tau", "ou_sigma", "critic_weight_decay", "actor_learning_rate")),
    ],
)
def test_annealed_coefficient_applies_without_retracing(algo, name):
    def anneal_setting(model):
        setattr(model, name, 0.1 / model.num_timesteps)

    settings = {"batch_norm": False} if algo == "ddpg2016" else {}
    model, expected = (learn_with_change(algo, anneal_setting, mode, **settings) for mode in ("auto", "eager"))
    th.testing.assert_close(get_weights(model), get_weights(expected), atol=1e-4, rtol=1e-3)
    assert not is_bitwise_equal(get_weights(model), get_weights(learn_with_change(algo, lambda _: None, **settings)))
    assert {(function.trace_count, function.eager_reason) for function in get_traced_functions(model)} == {(1, None)}


def test_alternating_flag_needs_two_traces():
    model = learn_with_change("ddpg2016", lambda model: model.actor.requires_grad_(model.num_timesteps % 2 == 0))
    assert [(function.trace_count, function.eager_reason) for function in get_traced_functions(model)] == [
        (2, None),
        (1, None),
    ]


def test_layer_replaced_at_every_step_stops_tracing(monkeypatch):
    def replace_layer(model):
        model.q_net.q_net[1] = nn.LeakyReLU(1 / model.num_timesteps)

    monkeypatch.setattr(traced_function, "MAX_TRACE_BURST", 3)
    model, expected = (learn_with_change("dqn2013", replace_layer, mode) for mode in ("auto", "eager"))
    th.testing.assert_close(get_weights(model), get_weights(expected), atol=1e-4, rtol=1e-3)
    assert get_traced_functions(model)[0].trace_count == 3 < model._n_updates


@pytest.mark.parametrize("algo", [algo for algo in SMALL_SETTINGS if algo != "mfec"])
def test_eager_mode_disables_tracing(algo, monkeypatch):
    monkeypatch.setattr(OpTracer, "__enter__", lambda _: pytest.fail("traced"))
    model = make_small_model(algo, update_route="eager").learn(40)
    model.predict(OBS, deterministic=True)
    assert model._n_updates and [function.trace_count for function in get_traced_functions(model)] == [0] * len(
        get_traced_functions(model)
    )


def test_assigned_update_route_applies_to_predict():
    model = make_small_model("dqn2015")
    model.update_route = "eager"
    model.predict(OBS, deterministic=True)
    assert [function.trace_count for function in get_traced_functions(model)] == [0]


@pytest.mark.parametrize(
    ("algo", "env_id", "settings"),
    [("dqn2015", "ALE/Pong-v5", {"learning_starts": 8, "held_out_states": 0}), ("ddpg2016", "Hopper-v5", {})],
)
def test_paper_presets_are_traced(algo, env_id, settings):
    model = make(algo, env_id, batch_size=4, **settings).learn(24)
    model.predict(model.env.reset(), deterministic=True)
    assert [(function.trace_count, function.eager_reason) for function in get_traced_functions(model)] == [
        (1, None)
    ] * 2


def test_override_runs_eagerly_regardless_of_module_name():
    class CountingDQN(DQN2015):
        calls = 0

        def _td_target(self, batch):
            self.calls += 1
            return batch.reward

    CountingDQN.__module__ = CountingDQN._td_target.__module__ = DQN2015.__module__
    model = CountingDQN("MlpPolicy", RandomEnv(), learning_starts=8).learn(40)
    assert model.calls == model._n_updates == 8


def test_subclass_that_overrides_no_traced_method_is_traced():
    class Policy(DQN2015.policy_aliases["MlpPolicy"]):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs, net_arch=[4])

    class TrainOverrideDQN(DQN2015):
        def train(self, *args, **kwargs):
            super().train(*args, **kwargs)

    assert (
        get_traced_functions(TrainOverrideDQN(Policy, RandomEnv(), learning_starts=8).learn(20))[0].eager_reason is None
    )


def test_recorded_mode_guards_attributes_of_override():
    class ScaledRewardDQN(DQN2015):
        def _td_target(self, batch):
            return batch.reward * self.scales[0]

    def train(mode):
        model = ScaledRewardDQN("MlpPolicy", RandomEnv(), learning_starts=8, seed=0, update_route=mode, device="cpu")
        model.scales = [1.0]
        model.learn(20).scales[0] = -1.0
        return model.learn(20, reset_num_timesteps=False)

    model = train("recorded")
    th.testing.assert_close(get_weights(model), get_weights(train("eager")))
    assert (get_traced_functions(model)[0].trace_count, get_traced_functions(model)[0].eager_reason) == (2, None)


def test_autocast_applies_to_traced_network():
    model = make_small_model("dqn2015", device="cpu")
    model.q_net.q_net.append(nn.LayerNorm(3))
    before = model.policy.action_values(OBS)
    with th.autocast("cpu", th.float16):
        assert np.array_equal(after := model.policy.action_values(OBS), model.q_net(th.tensor(OBS)).detach())
    assert not np.array_equal(before, after)


@pytest.mark.parametrize("algo", [algo for algo in SMALL_SETTINGS if algo != "mfec"])
def test_layer_frozen_after_updates_is_constant(algo):
    model = make_small_model(algo).learn(40)
    optimizer = getattr(model.policy, "actor", model.policy).optimizer
    weight = optimizer.param_groups[0]["params"][0].requires_grad_(False)
    expected = weight.clone()
    model.learn(40, reset_num_timesteps=False)
    assert th.equal(weight, expected)


def test_assigned_network_replaces_policy_network():
    model, network = make_small_model("dqn2015"), make_small_model("dqn2015", seed=1).q_net
    model.predict(OBS, deterministic=True)
    model.q_net = network
    np.testing.assert_allclose(model.policy.action_values(OBS), network.cpu()(th.tensor(OBS)).detach(), atol=1e-5)


def test_replaced_network_with_stale_optimizer_warns():
    model = make_small_model("dqn2015")
    model.policy.q_net = make_small_model("dqn2015", seed=1).q_net
    with pytest.warns(UserWarning, match="replace its optimizer too"):
        model.learn(20)


def test_critic_hook_affects_actor_gradient():
    model = make_small_model("ddpg2016")
    model.critic.joint_net[0].register_forward_hook(lambda _, __, output: output * 0)
    before = model.actor.mu[-2].weight.clone()
    assert th.equal(model.learn(20).actor.mu[-2].weight, before)


def test_instance_override_of_predict_is_used():
    model = make_small_model("dqn2015")
    model.policy._predict = lambda obs, deterministic: th.full((len(obs),), 7)
    assert model.predict(OBS, deterministic=True)[0].tolist() == [7]


@pytest.mark.parametrize("batch_norm", [True, "renorm"])
def test_batch_statistics_mode_keeps_target_running_statistics(batch_norm):
    model = make_small_model("ddpg2016", batch_norm=batch_norm)
    before, after = get_weights(model), get_weights(model.learn(20))
    buffers = [name for name, _ in model.policy.named_buffers()]
    assert [th.equal(before[name], after[name]) for name in buffers] == ["_target" in name for name in buffers]


def test_assigned_learning_rate_applies_to_both_ddpg_optimizers():
    model = make_small_model("ddpg2016", actor_learning_rate=0.5)
    model.learning_rate = 3e-6
    model.learn(12)
    assert [network.optimizer.param_groups[0]["lr"] for network in (model.actor, model.critic)] == [3e-6] * 2


def test_assigned_n_steps_applies_to_replay_buffer():
    model, expected = make_small_model("dqn2015"), get_weights(make_small_model("dqn2015", n_steps=3).learn(40))
    model.n_steps = 3
    assert is_bitwise_equal(get_weights(model.learn(40)), expected)


@pytest.mark.parametrize(
    ("algo", "name", "value"),
    [("dqn2015", "target_network", False), ("ddpg2016", "batch_norm", False), ("mfec", "k", 5), ("a3c", "n_steps", 9)],
)
def test_fixed_setting_assignment_is_rejected(algo, name, value):
    model = make_small_model(algo)
    with pytest.raises(InputError, match=f"pass {name}={value} to the constructor"):
        setattr(model, name, value)
    assert getattr(model, name) != value


def test_adam_step_count_skips_parameters_without_gradient():
    def train(cls):
        parameters = [nn.Parameter(th.zeros(2)) for _ in range(2)]
        optimizer = cls(parameters, 0.1)
        for step in range(12):
            parameters[0].grad = th.full((2,), step + 1.0)
            parameters[1].grad = th.full((2,), step + 1.0) if step in (3, 4, 8, 9, 11) else None
            optimizer.step()
        return parameters

    th.testing.assert_close(train(Adam), train(th.optim.Adam))


def test_hooks_run_in_every_update():
    model, calls = make_small_model("dqn2015").learn(20), []
    model.q_net.q_net[0].bias.register_post_accumulate_grad_hook(lambda _: calls.append("gradient"))
    with register_optimizer_step_post_hook(lambda *_: calls.append("step")):
        model.learn(8, reset_num_timesteps=False)
    assert calls == ["gradient", "step"] * 2


def test_mfec_holds_lock_during_table_access(monkeypatch):
    def is_locked():
        acquired = []
        thread = threading.Thread(
            target=lambda: acquired.append(TABLE_LOCK.acquire(False) and not TABLE_LOCK.release())
        )
        thread.start(), thread.join()
        return not acquired[0]

    def spy_on(name, method):
        monkeypatch.setattr(EpisodicMemory, name, lambda *args: (calls.add((name, is_locked())), method(*args))[1])

    calls = set()
    spy_on("estimate_value", EpisodicMemory.estimate_value), spy_on("write_entries", EpisodicMemory.write_entries)
    make_small_model("mfec").learn(20).predict(OBS, deterministic=True)
    assert calls == {("estimate_value", True), ("write_entries", True)}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("algo", ["dqn2015", "async_q", "dsr"])
def test_learn_warns_only_if_final_epsilon_is_high(algo):
    with pytest.warns(UserWarning, match=r"ended `learn` with epsilon at 1\.00"):
        make_small_model(algo).learn(40)
    make_small_model(algo, exploration_steps=20).learn(40)
