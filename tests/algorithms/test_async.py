"""The asynchronous methods with one worker. test_hogwild.py tests them with several."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import special, stats

from sb3_paper_algos import A3C, Adam, AsyncNStepQ, AsyncQ, AsyncSarsa, evaluate, make
from tests.algorithms import numpy_reference as reference
from tests.small_models import RandomEnv, make_small_model

LEARNING_RATE, GAMMA = 0.01, 0.9


def apply_shared_rmsprop(params, grads, state, learning_rate, max_norm):
    scale = min(max_norm / np.sqrt(sum((grad * grad).sum() for grad in grads.values())), 1)
    for name, grad in grads.items():
        state[name] = 0.99 * state.get(name, 0) + 0.01 * (scale * grad) ** 2
        params[name] = params[name] - learning_rate * scale * grad / np.sqrt(state[name] + 0.1)


def list_rollout_ranges(is_one_step):
    """The steps of each update, for episodes of 7 steps. One-step methods count their steps across episodes."""
    ends = [t for t in range(1, 29) if t % 7 == 0 or (t if is_one_step else t % 7) % 5 == 0]
    return [range(start, stop) for start, stop in zip([0, *ends], ends, strict=False)]


def assert_parameters_close(network, expected):
    for name, value in reference.get_parameter_arrays(network).items():
        np.testing.assert_allclose(value, expected[name], atol=2e-5, err_msg=name)


def compute_q_values(params, obs):
    layers = [reference.linear(params, "q_net.0"), reference.relu, reference.linear(params, "q_net.2")]
    return reference.apply_layers(layers, np.atleast_2d(obs))


@pytest.mark.parametrize("cls", [AsyncQ, AsyncSarsa, AsyncNStepQ])
def test_value_updates_match_numpy_reference(cls):
    env = RandomEnv()
    log, selected = reference.log_transitions(env), {}
    settings = {"gamma": GAMMA, "max_grad_norm": 12, "target_update_interval": 9, "policy_kwargs": {"net_arch": [8]}}
    model = cls("MlpPolicy", env, lambda progress: LEARNING_RATE * (1 + progress), n_workers=1, seed=0, **settings)
    select_action = model._select_action
    model._select_action = lambda obs: selected.setdefault(obs.tobytes(), select_action(obs))
    online = reference.get_parameter_arrays(model.q_net)
    target, state = dict(online), {}
    model.learn(28)

    for steps in list_rollout_ranges(is_one_step=cls is not AsyncNStepQ):
        obs, action, reward, next_obs, terminal = reference.gather_logged_batch(log, steps)
        next_q = compute_q_values(target, next_obs)[0]
        next_value = next_q.max(1)
        if cls is AsyncSarsa:  # the env's next action; at an episode's end, the one selected for the final observation
            next_actions = [log[t + 1][1] if (t + 1) % 7 else selected[log[t][3].tobytes()].item() for t in steps]
            next_value = next_q[range(len(steps)), next_actions]
        td_target = reward + GAMMA * (1 - terminal) * next_value
        for index in reversed(range(len(steps) - 1)) if cls is AsyncNStepQ else ():
            td_target[index] = reward[index] + GAMMA * td_target[index + 1]
        values, backward = compute_q_values(online, obs)
        backward(-2 * np.eye(3)[action.astype(int)] * (td_target[:, None] - values), grads := {})
        apply_shared_rmsprop(online, grads, state, LEARNING_RATE * (2 - steps.stop / 28), 12)
        if steps.stop // 9 > steps.start // 9:
            target = dict(online)
    assert_parameters_close(model.q_net, online)
    assert_parameters_close(model.q_net_target, target)


def compute_a3c_forward(params, obs, lstm_states):
    """The policy outputs and values along ``obs``, and each trunk's LSTM state after every step."""
    features, trajectories = [], []
    for trunk, (h, c) in enumerate(lstm_states):
        dense = np.tanh(obs @ params[f"trunks.{trunk}.dense.0.weight"].T + params[f"trunks.{trunk}.dense.0.bias"])
        lstm = {name.rpartition(".")[2]: value for name, value in params.items() if f"{trunk}.lstm" in name}
        trajectory = []
        for row in dense if lstm else ():
            gates = lstm["weight_ih"] @ row + lstm["bias_ih"] + lstm["weight_hh"] @ h + lstm["bias_hh"]
            i, f, g, o = np.split(gates, 4)
            c = special.expit(f) * c + special.expit(i) * np.tanh(g)
            h = special.expit(o) * np.tanh(c)
            trajectory.append((h, c))
        features.append(np.array([h for h, _ in trajectory]) if lstm else dense)
        trajectories.append(trajectory)
    outputs = features[0] @ params["policy_head.weight"].T + params["policy_head.bias"]
    return outputs, (features[-1] @ params["value_head.weight"].T + params["value_head.bias"])[:, 0], trajectories


def compute_a3c_objective(params, obs, lstm_states, action, returns, advantage, is_continuous):
    outputs, values, _ = compute_a3c_forward(params, obs, lstm_states)
    if is_continuous:
        policy = stats.norm(outputs[:, 0], np.sqrt(np.logaddexp(0, outputs[:, 1])))
        log_probability, entropy_bonus = policy.logpdf(action[:, 0]), 1e-4 * policy.entropy()
    else:
        probabilities = special.softmax(outputs, axis=1)
        log_probability = np.log(probabilities[range(len(obs)), action.astype(int)])
        entropy_bonus = -0.01 * (probabilities * np.log(probabilities)).sum(1)
    return (-log_probability * advantage - entropy_bonus + 0.5 * (returns - values) ** 2).sum()


@pytest.mark.parametrize(("is_continuous", "lstm_units"), [(False, 0), (True, 0), (False, 2)])
def test_a3c_updates_match_numerical_gradients(is_continuous, lstm_units):
    env = RandomEnv(action_space=spaces.Box(-99, 99, (1,)) if is_continuous else None)
    log = reference.log_transitions(env)
    policy_kwargs = {"net_arch": [2], "activation_fn": th.nn.Tanh, "lstm_units": lstm_units}
    model = A3C("MlpPolicy", env, LEARNING_RATE, n_workers=1, gamma=GAMMA, seed=0, policy_kwargs=policy_kwargs)
    params, state = reference.get_parameter_arrays(model.policy.network), {}
    model.learn(14)

    for steps in list_rollout_ranges(is_one_step=False)[:4]:
        if steps.start % 7 == 0:
            lstm_states = [(np.zeros(2), np.zeros(2))] * (2 if is_continuous else 1)
        obs, action, reward, next_obs, terminal = reference.gather_logged_batch(log, steps)
        _, values, trajectories = compute_a3c_forward(params, np.vstack([obs, next_obs[-1]]), lstm_states)
        returns = np.append(reward, 0 if terminal[-1] else values[-1])
        for index in reversed(range(len(steps))):
            returns[index] += GAMMA * returns[index + 1]
        constants, grads = (obs, lstm_states, action, returns[:-1], (returns - values)[:-1], is_continuous), {}
        for name, value in params.items():
            differences = [
                compute_a3c_objective(params | {name: value + delta}, *constants)
                - compute_a3c_objective(params | {name: value - delta}, *constants)
                for delta in 1e-6 * np.eye(value.size).reshape(-1, *value.shape)
            ]
            grads[name] = np.reshape(differences, value.shape) / 2e-6
        apply_shared_rmsprop(params, grads, state, LEARNING_RATE, 40)
        if lstm_units:  # the bootstrap step does not advance the state
            lstm_states = [trajectory[-2] for trajectory in trajectories]
    assert_parameters_close(model.policy.network, params)


@pytest.fixture(scope="module")
def epsilon_history():
    """The final epsilon and the current epsilon at each of 3,000 steps."""
    model, history = make_small_model("async_q", epsilon_resample_steps=1, exploration_steps=1000, n_steps=50), []
    model.learn(3000, lambda *_: history.append((model.final_epsilon, model.exploration_rate)) or True)
    return np.array(history).T


def test_final_epsilon_follows_paper_distribution(epsilon_history):
    frequencies = [(epsilon_history[0] == value).mean() for value in (0.1, 0.01, 0.5)]
    assert frequencies == pytest.approx([0.4, 0.3, 0.3], abs=0.03)


def test_epsilon_decays_linearly_to_final_epsilon(epsilon_history):
    final_epsilons, epsilons = epsilon_history
    np.testing.assert_allclose(epsilons, 1 + (final_epsilons - 1) * np.minimum(np.arange(1, 3001) / 1000, 1))


def test_a3c_predict_samples_from_softmax():
    model = make_small_model("a3c")
    model.policy.network.policy_head.weight.data.zero_()
    model.policy.network.policy_head.bias.data = th.tensor([0.2, 0.7, 0.1], device=model.device).log()
    actions, _ = model.predict(np.zeros((5000, 3), np.float32))
    assert np.bincount(actions) / 5000 == pytest.approx([0.2, 0.7, 0.1], abs=0.02)


class DelayedCueEnv(gym.Env):
    """The first observation indicates which action is rewarded three steps later."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.step_count = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.step_count += 1
        terminated = self.step_count == 4
        return np.float32([0, self.step_count / 4]), float(terminated and action == self.cue), terminated, False, {}


def score_delayed_cue(lstm_units):
    policy_kwargs = {"net_arch": [16], "lstm_units": lstm_units, "optimizer_class": Adam}
    model = A3C("MlpPolicy", DelayedCueEnv, 3e-3, n_workers=1, seed=0, policy_kwargs=policy_kwargs).learn(5000)
    return evaluate(model, DelayedCueEnv(), episodes=100).mean_return


def test_lstm_policy_solves_memory_task():
    assert score_delayed_cue(lstm_units=16) == 1


def test_feed_forward_policy_fails_memory_task():
    assert score_delayed_cue(lstm_units=0) < 0.65


def test_gaussian_a3c_learns():
    model = make("a3c", "InvertedPendulum-v5", seed=0, n_workers=1).learn(40_000)
    assert evaluate(model, episodes=5).mean_return > 100  # a random policy scores 5
