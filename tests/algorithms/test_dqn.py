import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_paper_algos import DQN2013, DQN2015, DivergenceError, DoubleDQN, evaluate, make
from tests.algorithms import numpy_reference as reference
from tests.small_models import RandomEnv, get_weights, is_bitwise_equal, make_small_model

SMALL_FRAME_SPACE = spaces.Box(0, 255, (4, 44, 44), np.uint8)
ATARI_SPACE = spaces.Box(0, 255, (4, 84, 84), np.uint8)


def create_reference_q_network(params, strides):
    if not strides:
        return [
            reference.linear(params, "q_net.0"),
            reference.relu,
            reference.linear(params, "q_net.2"),
            reference.relu,
            reference.linear(params, "q_net.4"),
        ]
    layers = [lambda x: (x / 255, lambda grad, _: grad)]
    for index, stride in enumerate(strides):
        layers += [reference.convolution(params, f"features_extractor.cnn.{2 * index}", stride), reference.relu]
    return [
        *layers,
        reference.flatten,
        reference.linear(params, "features_extractor.linear.0"),
        reference.relu,
        reference.linear(params, "q_net.0"),
    ]


@pytest.mark.parametrize("pixels", [False, True])
@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (DQN2013, {}),
        (DQN2015, {}),
        (DQN2015, {"target_network": False}),
        (DQN2015, {"target_update_unit": "updates", "target_update_interval": 2}),
        (DoubleDQN, {}),
        (DoubleDQN, {"policy_kwargs": {"shared_bias": True}}),
    ],
)
def test_updates_match_numpy_reference(cls, settings, pixels):
    env = RandomEnv(SMALL_FRAME_SPACE) if pixels else RandomEnv()
    log, learning_rate, steps = reference.log_transitions(env), 2.5e-4 if pixels else 5e-3, 20 if cls is DQN2013 else 40
    interval = {} if cls is DQN2013 else {"target_update_interval": 12}
    settings = {"learning_starts": 12, "batch_size": 6, "seed": 3} | interval | settings
    model = cls("CnnPolicy" if pixels else "MlpPolicy", env, learning_rate, **settings)
    online, batches = reference.get_parameter_arrays(model.q_net), reference.spy_on_batches(model)
    initial, target, state = dict(online), dict(online), {}
    strides = ([4, 2] if cls is DQN2013 else [4, 2, 1]) if pixels else []
    model.learn(steps)

    period = 1 if cls is DQN2013 else 4
    assert [step for step, _ in batches] == list(range(12 + period, steps + 1, period))
    for update_count, (step, indices) in enumerate(batches, 1):
        counts_updates = "target_update_unit" in settings
        if cls is DQN2013 or settings.get("target_network") is False or (step % 12 == 0 and not counts_updates):
            target = dict(online)
        obs, action, reward, next_obs, terminal = reference.gather_logged_batch(log, indices)
        rows, next_q = np.arange(6), reference.apply_layers(create_reference_q_network(target, strides), next_obs)[0]
        selection_q = (
            reference.apply_layers(create_reference_q_network(online, strides), next_obs)[0]
            if cls is DoubleDQN
            else next_q
        )
        td_target = reward + 0.99 * (1 - terminal) * next_q[rows, selection_q.argmax(1)]
        q, backward = reference.apply_layers(create_reference_q_network(online, strides), obs)
        error = td_target - q[rows, action.astype(int)]
        output_grad, grads = np.zeros_like(q), {}
        output_grad[rows, action.astype(int)] = -(error if cls is DQN2013 else error.clip(-1, 1))
        backward(output_grad, grads)
        reference.centered_rmsprop(online, grads, state, learning_rate)
        if counts_updates and update_count % 2 == 0:
            target = dict(online)

    for name, value in reference.get_parameter_arrays(model.q_net).items():
        expected_change = online[name] - initial[name]
        np.testing.assert_allclose(
            value - initial[name], expected_change, atol=1e-3 * np.abs(expected_change).max() + 1e-7, err_msg=name
        )
    if model.target_network:
        for name, value in reference.get_parameter_arrays(model.q_net_target).items():
            np.testing.assert_allclose(value, target[name], atol=1e-5)
    else:
        assert model.q_net_target is model.q_net


@pytest.mark.parametrize(
    ("cls", "settings", "expected"),
    [
        (DQN2015, {}, {10: 1.0, 20: 1.0, 40: 0.55, 60: 0.1, 80: 0.1}),
        (DoubleDQN, {"exploration_starts": 0}, {10: 0.775, 40: 0.1}),
        (DQN2013, {}, {10: 0.775, 20: 0.55, 40: 0.1}),
        (DQN2015, {"exploration_fraction": 0.25}, {10: 0.55, 20: 0.1}),
    ],
)
def test_epsilon_follows_schedule(cls, settings, expected):
    duration = {} if "exploration_fraction" in settings else {"exploration_steps": 40}
    model, epsilon_by_step = cls("MlpPolicy", RandomEnv(), learning_starts=20, **duration, **settings), {}
    model.learn(80, lambda *_: epsilon_by_step.update({model.num_timesteps - 1: model.exploration_rate}) or True)
    assert {step: (epsilon_by_step | {80: model.exploration_rate})[step] for step in expected} == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("cls", "torso_parameter_count", "parameters_per_action"), [(DQN2015, 1_684_128, 513), (DQN2013, 676_144, 257)]
)
def test_parameter_count_matches_paper(cls, torso_parameter_count, parameters_per_action):
    model = cls("CnnPolicy", RandomEnv(ATARI_SPACE), seed=0)
    assert (
        sum(parameter.numel() for parameter in model.q_net.parameters())
        == torso_parameter_count + 3 * parameters_per_action
    )


@pytest.mark.parametrize("cls", [DQN2015, DQN2013])
def test_initialization_matches_paper(cls):
    model = cls("CnnPolicy", RandomEnv(ATARI_SPACE), seed=0)
    for layer in model.q_net.modules():
        if isinstance(layer, th.nn.Conv2d | th.nn.Linear):
            bound = layer.weight[0].numel() ** -0.5
            assert 0.98 * bound < layer.weight.abs().max() <= bound and layer.bias.abs().max() <= bound
    assert is_bitwise_equal(model.q_net.state_dict(), model.q_net_target.state_dict())


def test_defaults_match_paper():
    model = DQN2015("MlpPolicy", RandomEnv())
    expected = {
        "learning_rate": 2.5e-4,
        "buffer_size": 10**6,
        "learning_starts": 50_000,
        "batch_size": 32,
        "gamma": 0.99,
    }
    expected |= {
        "target_update_interval": 10_000,
        "exploration_final_eps": 0.1,
        "exploration_steps": 10**6,
        "max_grad_norm": None,
    }
    assert expected.items() <= model.get_settings().items() and model.train_freq.frequency == 4


def test_greedy_ties_are_broken_at_random():
    env = RandomEnv(action_space=spaces.Discrete(3, start=5))
    model = make_small_model(
        "dqn2015", env, learning_rate=0, exploration_initial_eps=0, exploration_final_eps=0, learning_starts=30
    )
    output_layer = model.q_net.q_net[-1]
    output_layer.weight.data.zero_()
    output_layer.bias.data = th.tensor([1.0, 0.0, 1.0], device=model.device)
    model.learn(432)
    counts = np.bincount(env.actions[30:])[5:]
    assert counts[1] == 0 and 160 < counts[0] < 240


def test_random_actions_skip_forward_pass():
    model = make_small_model("dqn2015", exploration_initial_eps=0, exploration_final_eps=0, learning_starts=30)
    forward_calls, action_values = [], model.policy.action_values
    model.policy.action_values = lambda obs: forward_calls.append(1) or action_values(obs)
    model.learn(40)
    assert len(forward_calls) == 10


def test_disabled_replay_uses_latest_transitions():
    model = make_small_model("dqn2015", experience_replay=False, buffer_size=20)
    batches = reference.spy_on_batches(model)
    model.learn(32)
    assert len(batches) == 6
    for step, indices in batches:
        assert sorted(indices) == sorted(np.arange(step - 8, step) % 20)


def test_max_grad_norm_clips_mean_gradient():
    model = make_small_model("dqn2015", max_grad_norm=0.01).learn(12)
    assert th.cat(
        [parameter.grad.flatten() for parameter in model.q_net.parameters()]
    ).norm().item() / 8 == pytest.approx(0.01, rel=1e-3)


def test_held_out_q_is_mean_max_q_of_fixed_states():
    model = make_small_model("dqn2015", held_out_interval_steps=21, held_out_states=70).learn(12)
    states = model.held_out_set.obs.copy()
    model.learn(100, lambda *_: model.num_timesteps < 42, reset_num_timesteps=False, log_interval=None)
    expected = (
        reference.apply_layers(create_reference_q_network(reference.get_parameter_arrays(model.q_net), []), states)[0]
        .max(1)
        .mean()
    )
    assert len(states) == 70 and model.logger.name_to_value["train/held_out_q"] == pytest.approx(expected, abs=1e-5)


def test_target_receives_batch_norm_statistics_of_updates():
    model = make(
        "double_dqn",
        "ALE/Pong-v5",
        seed=0,
        conf="zoo_configs/dqn2015-bn_elu.yml",
        screen_size=48,
        learning_starts=8,
        batch_size=4,
        target_update_interval=16,
        held_out_states=4,
    )
    norms = [module for module in model.q_net.modules() if "BatchNorm" in type(module).__name__]
    assert model.observation_space.shape == (4, 48, 48) and len(norms) == 4
    assert not any(isinstance(module, th.nn.ReLU) for module in model.q_net.modules())
    model.learn(100, lambda *_: model.num_timesteps < 16)
    assert [norm.num_batches_tracked for norm in norms] == [model._n_updates] * 4 == [1] * 4
    target = model.q_net_target.features_extractor.cnn[1]
    assert th.equal(target.running_mean, norms[0].running_mean) and target.running_mean.abs().sum() > 0


def test_overridden_td_target_matches_eager_mode():
    class AnnealedDQN(DQN2015):
        def _td_target(self, batch):
            return super()._td_target(batch) / self.num_timesteps

    auto, eager = (
        AnnealedDQN("MlpPolicy", RandomEnv(), learning_starts=8, seed=0, update_route=mode).learn(40)
        for mode in ("auto", "eager")
    )
    assert is_bitwise_equal(get_weights(auto), get_weights(eager))


def test_non_finite_loss_raises_divergence_error():
    with pytest.raises(DivergenceError, match=r"at step \d+: loss="):
        make_small_model("dqn2013", learning_rate=1e6, policy_kwargs={"optimizer_class": th.optim.SGD}).learn(200)


@pytest.mark.parametrize("algo", ["dqn2013", "dqn2015", "double_dqn"])
def test_dqn_learns_cartpole(algo):
    assert (
        evaluate(make(algo, "CartPole-v1", seed=0).learn(30_000), episodes=5).mean_return > 100
    )  # a random policy scores 22
