import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise

from sb3_paper_algos import DDPG2016, InputError, OUNoise, evaluate, make
from tests.algorithms import numpy_reference as reference
from tests.small_models import RandomEnv, get_weights, is_bitwise_equal, make_random_env, make_small_model

LOW, HIGH = np.array([-1, 2]), np.array([3, 2.5])


def create_reference_actor(params, norm, training):
    if not norm:
        return [
            reference.linear(params, "mu.0"),
            reference.relu,
            reference.linear(params, "mu.2"),
            reference.relu,
            reference.linear(params, "mu.4"),
            reference.tanh,
        ]
    first, second, third = (reference.batch_norm(params, f"mu.{index}", training) for index in (0, 2, 5))
    hidden = [
        first,
        reference.linear(params, "mu.1"),
        second,
        reference.relu,
        reference.linear(params, "mu.4"),
        third,
        reference.relu,
    ]
    return [*hidden, reference.linear(params, "mu.7"), reference.tanh]


def apply_reference_critic(params, norm, training, obs, action):
    """Return Q, and a function that stores the parameters' gradients and returns the action's gradient."""
    layers = [reference.linear(params, "state_net.0"), reference.relu]
    if norm:
        first, second = (reference.batch_norm(params, f"state_net.{index}", training) for index in (0, 2))
        layers = [first, reference.linear(params, "state_net.1"), second, reference.relu]
    state, state_backward = reference.apply_layers(layers, obs)
    joint = [reference.linear(params, "joint_net.0"), reference.relu, reference.linear(params, "joint_net.2")]
    q, joint_backward = reference.apply_layers(joint, np.hstack([state, action]))

    def backward(grad, grads):
        state_grad, action_grad = np.hsplit(joint_backward(grad[:, None], grads), [state.shape[1]])
        state_backward(state_grad, grads)
        return action_grad

    return q[:, 0], backward


@pytest.mark.parametrize("mode", ["auto", "eager"])
@pytest.mark.parametrize(
    "settings",
    [
        {"batch_norm": False},
        {"batch_norm": False, "decayed_parameters": "all", "decay_form": "coupled"},
        {"decay_form": "coupled", "target_statistics": "soft"},
        {"target_statistics": "soft", "decayed_parameters": "all", "critic_weight_decay": 2.0},
        {"target_statistics": "copy", "decayed_parameters": "weights"},
        {"target_statistics": "batch"},
        {"target_networks": False},
    ],
)
def test_updates_match_numpy_reference(settings, mode):
    env, tau = make_random_env("ddpg2016"), 0.2
    log = reference.log_transitions(env)
    # The gradient of a bias before batch norm is rounding error, which Adam's default eps would amplify.
    policy_kwargs = {"net_arch": [16, 12], "optimizer_kwargs": {"eps": 1e-4}, "output_bound": 0.3}
    model = make_small_model("ddpg2016", env, tau=tau, policy_kwargs=policy_kwargs, update_route=mode, **settings)
    mu, q, batches = (
        reference.get_parameter_arrays(model.actor),
        reference.get_parameter_arrays(model.critic),
        reference.spy_on_batches(model),
    )
    mu_target, q_target = (dict(mu), dict(q)) if model.target_networks else (mu, q)
    norm, target_statistics, actor_state, critic_state = model.batch_norm, model.target_statistics, {}, {}
    target_statistics = target_statistics if model.target_networks else "soft"
    model.learn(16)

    assert [step for step, _ in batches] == list(range(8, 17))
    for _, indices in batches:
        obs, action, reward, next_obs, terminal = reference.gather_logged_batch(log, indices)
        # Pass copies, because a target network's forward pass does not update its running statistics.
        next_action = reference.apply_layers(
            create_reference_actor(dict(mu_target), norm, target_statistics == "batch"), next_obs
        )[0]
        td_target = (
            reward
            + 0.99
            * (1 - terminal)
            * apply_reference_critic(dict(q_target), norm, target_statistics == "batch", next_obs, next_action)[0]
        )
        value, backward = apply_reference_critic(q, norm, True, obs, 2 * (action - LOW) / (HIGH - LOW) - 1)
        backward(2 * (value - td_target) / 8, grads := {})
        for name in grads:
            is_matrix = q[name].ndim == 2
            decays = {"all": True, "weights": is_matrix, "hidden_weights": is_matrix and name != "joint_net.2.weight"}
            decay = model.critic_weight_decay * q[name] * decays[model.decayed_parameters]
            if model.decay_form == "coupled":
                grads[name] = grads[name] + decay
            else:
                q[name] = q[name] - 1e-3 * decay
        reference.adam(q, grads, critic_state, 1e-3, 1e-4)

        policy_action, actor_backward = reference.apply_layers(create_reference_actor(mu, norm, True), obs)
        actor_backward(
            apply_reference_critic(q, norm, False, obs, policy_action)[1](np.full(8, -1 / 8), {}), grads := {}
        )
        reference.adam(mu, grads, actor_state, 1e-4, 1e-4)

        for online, target in ((mu, mu_target), (q, q_target)):
            for name in online:
                coefficient = {"soft": tau, "copy": 1, "batch": 0}[target_statistics] if "running" in name else tau
                target[name] = coefficient * online[name] + (1 - coefficient) * target[name]

    for network, expected in zip(
        ("actor", "critic", "actor_target", "critic_target"), (mu, q, mu_target, q_target), strict=True
    ):
        for name, value in reference.get_parameter_arrays(getattr(model, network)).items():
            np.testing.assert_allclose(value, expected[name], atol=5e-6, err_msg=f"{network}.{name}")


def test_default_networks_match_paper():
    model = DDPG2016("MlpPolicy", make_random_env("ddpg2016"), seed=0)
    for network, shapes in (
        (model.actor, [(400, 3), (300, 400), (2, 300)]),
        (model.critic, [(400, 3), (300, 402), (1, 300)]),
    ):
        layers = [layer for layer in network.modules() if isinstance(layer, th.nn.Linear)]
        assert [tuple(layer.weight.shape) for layer in layers] == shapes
        for layer, bound in zip(layers, [3**-0.5, shapes[1][1] ** -0.5, 3e-3], strict=True):
            assert 0.95 * bound < layer.weight.abs().max() <= bound and layer.bias.abs().max() <= bound


def test_defaults_match_paper():
    model = DDPG2016("MlpPolicy", make_random_env("ddpg2016"))
    assert (model.tau, model.batch_size, model.gamma, model.buffer_size, model.batch_norm) == (
        0.001,
        64,
        0.99,
        10**6,
        True,
    )


def test_pixel_network_matches_paper():
    model = DDPG2016(
        "CnnPolicy", make_random_env("ddpg2016", spaces.Box(0, 255, (9, 64, 64), np.uint8)), batch_norm=False
    )
    shapes = [tuple(weight.shape) for weight in model.critic.parameters() if weight.ndim > 1]
    assert shapes == [(32, 9, 3, 3), (32, 32, 3, 3), (32, 32, 3, 3), (200, 2050), (200, 200), (1, 200)]
    assert model.critic.joint_net[-1].weight.abs().max() <= 3e-4


def get_rates_and_decays(model):
    return [
        (network.optimizer.param_groups[0]["lr"], network.optimizer.param_groups[0]["weight_decay"])
        for network in (model.actor, model.critic)
    ]


def test_optimizer_settings_survive_load(tmp_path):
    model = make_small_model("ddpg2016").learn(20)
    model.save(tmp_path / "model")
    loaded = DDPG2016.load(tmp_path / "model", make_random_env("ddpg2016"))
    assert (
        get_rates_and_decays(model)
        == get_rates_and_decays(loaded)
        == get_rates_and_decays(loaded.learn(20))
        == [(1e-4, 0), (1e-3, 0.01)]
    )


def test_load_overrides_noise_settings(tmp_path):
    make_small_model("ddpg2016").learn(20).save(tmp_path / "model")
    assert DDPG2016.load(tmp_path / "model", make_random_env("ddpg2016"), ou_sigma=0.7).action_noise.sigma == 0.7


def test_learning_rate_is_default_of_both_optimizers():
    assert get_rates_and_decays(make_small_model("ddpg2016", learning_rate=3e-4).learn(10)) == [(3e-4, 0), (3e-4, 0.01)]
    model = make_small_model(
        "ddpg2016", learning_rate=3e-4, critic_learning_rate=lambda remaining: 0.002 + remaining
    ).learn(10)
    assert get_rates_and_decays(model) == [(3e-4, 0), (0.002, 0.01)]
    assert get_rates_and_decays(make("ddpg2016", "Hopper-v5", learning_rate=3e-4)) == [(3e-4, 0), (3e-4, 0.01)]


@pytest.mark.parametrize("batch_norm", [True, "renorm"])
def test_acting_does_not_update_running_statistics(batch_norm):
    model = make_small_model("ddpg2016", batch_norm=batch_norm, gradient_steps=0, target_statistics="soft")
    before = get_weights(model)
    with pytest.warns(UserWarning, match="no update"):
        model.learn(20)
    model.policy.set_training_mode(True)
    model.predict(np.ones((5, 3), np.float32))
    assert is_bitwise_equal(before, get_weights(model))


@pytest.mark.parametrize("batch_norm", [True, "renorm"])
def test_soft_target_statistics_follow_tau(batch_norm):
    model = make_small_model("ddpg2016", batch_norm=batch_norm, tau=0.5, target_statistics="soft").learn(8)  # 1 update
    mean = "running_mean" if batch_norm is True else "ra_mean"
    for online, target in (
        (model.actor.mu, model.actor_target.mu),
        (model.critic.state_net, model.critic_target.state_net),
    ):
        assert getattr(online[0], mean).abs().sum() > 0
        th.testing.assert_close(getattr(target[0], mean), 0.5 * getattr(online[0], mean))


@pytest.mark.parametrize("dt", [1.0, 0.5])
def test_ou_noise_statistics_match_theory(dt):
    noise, lag_1_correlation = OUNoise((400, 1), dt=dt, rng=0), 1 - 0.15 * dt
    samples = np.array([noise() for _ in range(600)])[100:]
    assert samples.var() == pytest.approx(0.04 * dt / (1 - lag_1_correlation**2), rel=0.03)
    for lag in (1, 5):
        assert (samples[lag:] * samples[:-lag]).mean() / samples.var() == pytest.approx(
            lag_1_correlation**lag, abs=0.015
        )
    assert abs(np.corrcoef(samples[:, ::2].ravel(), samples[:, 1::2].ravel())[0, 1]) < 0.03


def test_ou_noise_resets_per_env():
    lengths = iter([5, 50])
    env = make_vec_env(lambda: RandomEnv(action_space=spaces.Box(-1, 1, (2,)), length=next(lengths)), 2)
    model = make_small_model("ddpg2016", env).learn(10)
    assert not model.action_noise.state[0].any() and model.action_noise.state[1].all()
    state, noise_states = model.action_noise.state.copy(), []
    model.action_noise.sigma = 0
    model.learn(2, lambda *_: noise_states.append(model.action_noise.state.copy()) or True, reset_num_timesteps=False)
    np.testing.assert_allclose(noise_states[0], 0.85 * state)


def collect_actions(noise):
    env = make_vec_env(lambda: make_random_env("ddpg2016"), 2)
    make_small_model("ddpg2016", env, action_noise=noise, learning_rate=0).learn(60)
    return np.array(env.get_attr("actions")[0])


def test_actions_without_noise_start_at_center_of_bounds():
    np.testing.assert_allclose(collect_actions(None), np.tile((LOW + HIGH) / 2, (30, 1)), atol=0.05)


def test_actions_with_sb3_noise_span_asymmetric_bounds():
    actions = collect_actions(NormalActionNoise(np.zeros(2), np.full(2, 10.0)))
    np.testing.assert_array_equal([actions.min(0), actions.max(0)], [LOW, HIGH])


@pytest.mark.parametrize("noise", [None, NormalActionNoise(np.zeros(2), np.ones(2))])
def test_noise_class_survives_load(noise, tmp_path):
    model = make_small_model("ddpg2016", make_vec_env(lambda: make_random_env("ddpg2016"), 2), action_noise=noise)
    model.learn(10).save(tmp_path / "model")
    assert type(DDPG2016.load(tmp_path / "model").action_noise) is type(model.action_noise)


def test_unbounded_action_space_is_rejected():
    with pytest.raises(InputError, match="unbounded"):
        DDPG2016("MlpPolicy", RandomEnv(action_space=spaces.Box(-np.inf, np.inf, (1,))))


def test_zoo_noise_keys_select_sb3_noise():
    model = make("ddpg2016", "Pendulum-v1", noise_type="normal", noise_std=0.3)
    assert isinstance(model.action_noise, NormalActionNoise) and model.action_noise._sigma == [0.3]


def test_ddpg_learns_pendulum():
    model = make("ddpg2016", "Pendulum-v1", seed=0).learn(12_000)
    assert evaluate(model, episodes=10).mean_return > -400  # a random policy scores -1200


@pytest.mark.parametrize(
    "change", [{"critic_weight_decay": 0.0}, {"critic_weight_decay": 5.0}, {"decay_form": "coupled"}]
)
def test_load_overrides_weight_decay(change, tmp_path):
    make_small_model("ddpg2016").save(tmp_path / "model")
    loaded = get_weights(DDPG2016.load(tmp_path / "model", make_random_env("ddpg2016"), **change).learn(20))
    assert is_bitwise_equal(loaded, get_weights(make_small_model("ddpg2016", **change).learn(20)))
    assert not is_bitwise_equal(loaded, get_weights(make_small_model("ddpg2016").learn(20)))
