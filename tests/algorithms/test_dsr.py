import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from sb3_paper_algos import DSR, Adam, InputError, RewardChange, Subgoals, evaluate, make
from sb3_paper_algos.algorithms.dsr.subgoals import find_best_cut
from tests.algorithms import numpy_reference as reference
from tests.small_models import RandomEnv, get_weights, is_bitwise_equal, make_small_model

GAMMA, LEARNING_RATE = 0.9, 0.005


def create_reference_encoder(params, network):
    return [
        reference.linear(params, f"{network}.encoder.0"),
        reference.relu,
        reference.linear(params, f"{network}.encoder.2"),
        reference.tanh,
    ]


def create_reference_head(params, network, action):
    """Return the head of ``action`` as a list of linear and ReLU layers."""
    head_params = {}
    for index in (0, 1):
        head_params |= {
            f"{index}.weight": params[f"{network}.heads.weights.{index}"][action].T,
            f"{index}.bias": params[f"{network}.heads.biases.{index}"][action, 0],
        }
    return [reference.linear(head_params, "0"), reference.relu, reference.linear(head_params, "1")]


def compute_reward_phase_gradients(params, next_obs, reward):
    features, encoder_backward = reference.apply_layers(create_reference_encoder(params, "q_net"), next_obs)
    reconstruction, decoder_backward = reference.apply_layers(
        [reference.linear(params, "decoder.0"), reference.relu, reference.linear(params, "decoder.2")], features
    )
    reward_grad = (features @ params["q_net.reward.weight"].T - reward[:, None]).clip(-1, 1)
    grads = {"q_net.reward.weight": reward_grad.T @ features}
    encoder_backward(
        reward_grad @ params["q_net.reward.weight"] + decoder_backward(2 * (reconstruction - next_obs), grads), grads
    )
    return grads


def compute_successor_phase_gradients(params, obs, action, next_obs, terminal):
    grads = {name: np.zeros_like(value) for name, value in params.items() if name.startswith("q_net.heads")}
    for s, a, s_next, is_terminal in zip(obs[:, None], action.astype(int), next_obs[:, None], terminal, strict=True):
        features, next_features = (
            reference.apply_layers(create_reference_encoder(params, "q_net_target"), state)[0] for state in (s, s_next)
        )
        maps = [
            reference.apply_layers(create_reference_head(params, "q_net_target", index), next_features)[0]
            for index in range(3)
        ]
        best = max(maps, key=lambda next_map: (next_map @ params["q_net_target.reward.weight"].T).item())
        predicted, backward = reference.apply_layers(
            create_reference_head(params, "q_net", a),
            reference.apply_layers(create_reference_encoder(params, "q_net"), s)[0],
        )
        backward(
            (predicted - features - GAMMA * (next_features if is_terminal else best)).clip(-1, 1), head_grads := {}
        )
        for index in (0, 1):
            grads[f"q_net.heads.weights.{index}"][a] += head_grads[f"{index}.weight"].T
            grads[f"q_net.heads.biases.{index}"][a] += head_grads[f"{index}.bias"]
    return grads


def test_updates_match_numpy_reference():
    env, policy_kwargs = RandomEnv(), {"net_arch": [7], "feature_size": 5, "head_arch": [6]}
    log = reference.log_transitions(env)
    model = make_small_model(
        "dsr", env, learning_rate=LEARNING_RATE, gamma=GAMMA, reward_interval_steps=15, policy_kwargs=policy_kwargs
    )
    params, batches, state = reference.get_parameter_arrays(model.policy), reference.spy_on_batches(model), {}
    model.learn(48)

    assert [step for step, _ in batches] == sorted([*range(12, 49, 4), *[15] * 4, *[30] * 2, 45])
    assert {log[index][4] for _, indices in batches for index in indices if index % 7 == 6} == {True, False}
    for step, indices in batches:
        obs, action, reward, next_obs, terminal = reference.gather_logged_batch(log, indices)
        if step % 20 == 0:
            params |= {
                name.replace("q_net", "q_net_target"): params[name] for name in params if name.startswith("q_net.")
            }
        if step % 15 == 0:
            reference.centered_rmsprop(
                params, compute_reward_phase_gradients(params, next_obs, reward), state, LEARNING_RATE
            )
        else:
            reference.centered_rmsprop(
                params, compute_successor_phase_gradients(params, obs, action, next_obs, terminal), state, LEARNING_RATE
            )
    for name, value in reference.get_parameter_arrays(model.policy).items():
        np.testing.assert_allclose(value, params[name], atol=2e-5, err_msg=name)


def test_one_hot_successor_map_converges_to_closed_form():
    env = gym.make("PaperMaze-Small-v0", layout=["...", ".#G"], max_episode_steps=8)
    maze, policy_kwargs = env.unwrapped, {"feature_size": None, "head_arch": [], "optimizer_class": Adam}
    model = DSR(
        "MlpPolicy",
        env,
        lambda remaining: 0.02 * remaining,
        learning_starts=1000,
        gamma=0.8,
        train_freq=1,
        target_update_interval=50,
        successor_policy="random",
        policy_kwargs=policy_kwargs,
        seed=0,
    )
    model.learn(6000)
    transition_matrix = np.zeros((5, 5))
    for cell, action in ((cell, action) for cell in maze.cells[:4] for action in range(5)):
        transition_matrix[maze.cells.index(cell), maze.cells.index(maze.get_next_cell(cell, action))] += 1 / 5
    learned = model.successor_map(np.eye(5, dtype=np.float32)[:4]).mean(axis=1)
    np.testing.assert_allclose(learned, np.linalg.inv(np.eye(5) - 0.8 * transition_matrix)[:4], atol=0.02)


def test_reward_phase_oversamples_rewarded_transitions():
    model = make_small_model(
        "dsr", "PaperMaze-Small-v0", learning_starts=1500, reward_interval_steps=1499, reward_updates=200, batch_size=50
    )
    batches = reference.spy_on_batches(model)
    rewarded = model.learn(2000).replay_buffer.rewards[:, 0] > 0
    reward_phase_fraction, successor_phase_fraction = (
        np.mean([rewarded[indices] for step, indices in batches if (step == 1499) == is_reward_phase])
        for is_reward_phase in (True, False)
    )
    assert (
        0 < rewarded[:1499].mean() < 0.02
        and reward_phase_fraction == pytest.approx(0.2, abs=0.03)
        and successor_phase_fraction < 0.02
    )


@pytest.fixture(scope="module")
def trained_model():
    return make("dsr", "PaperMaze-Small-v0", seed=0).learn(15_000)


def test_dsr_learns_optimal_maze_path(trained_model):
    assert evaluate(trained_model, episodes=1).returns == [-1.5]


def test_features_do_not_collapse(trained_model):
    features = trained_model.features(np.eye(14, dtype=np.float32))
    assert features.std(axis=0).mean() > 0.1 and np.linalg.matrix_rank(features, tol=0.05) == 14


def test_successor_map_factorizes_action_values(trained_model):
    obs = np.eye(14, dtype=np.float32)
    assert trained_model.features(obs[0]).shape == (32,) and trained_model.successor_map(obs[0]).shape == (5, 32)
    np.testing.assert_allclose(
        trained_model.successor_map(obs) @ trained_model.reward_weights,
        trained_model.policy.action_values(obs),
        atol=1e-4,
    )


def test_reward_change_reaches_new_value_within_30_steps(trained_model):
    experiment, before = RewardChange(steps=30), get_weights(trained_model)
    experiment.init_callback(trained_model)
    experiment.on_training_end()
    assert experiment.result["level"] == pytest.approx(-0.5 * sum(0.99**t for t in range(6)) + 10 * 0.99**6)
    assert experiment.result["steps_needed"] < 30 and is_bitwise_equal(before, get_weights(trained_model))


def test_refit_reward_updates_only_reward_weights(trained_model):  # modifies the fixture's reward weights
    before = get_weights(trained_model)
    trained_model.env.env_method("set_goal_reward", 3.0)
    after = get_weights(trained_model.refit_reward(40))
    assert [name for name in before if not before[name].equal(after[name])] == [
        "q_net.reward.weight",
        "q_net_target.reward.weight",
    ]
    assert trained_model.features(
        trained_model.env.envs[0].unwrapped.get_observation((2, 1))
    ) @ trained_model.reward_weights == pytest.approx(3, abs=0.01)


def test_subgoals_require_random_successor_policy(trained_model):
    with pytest.raises(InputError, match="successor_policy='random'"):
        trained_model.subgoals()


def test_top_subgoals_are_near_doors():
    subgoals, doors = Subgoals(), [(1, 4), (3, 9)]
    make("dsr", "PaperMaze-Rooms-v0", seed=0).learn(30_000, subgoals)
    distances = np.abs(np.array(subgoals.result["cells"])[:, None] - doors).sum(axis=2)
    assert (distances.min(axis=1) <= 1).all() and set(distances.argmin(axis=1)) == {0, 1}


def test_best_cut_separates_two_clusters():
    affinity = np.kron([[1, 0.01], [0.01, 1]], np.ones((4, 4)))[:7, :7]
    order, first_size, ncut = find_best_cut(affinity)
    assert set(order[:first_size]) in ({0, 1, 2, 3}, {4, 5, 6}) and ncut == pytest.approx(0.12 / 16.12 + 0.12 / 9.12)


def test_pixel_networks_match_paper():
    model = make("dsr", "PaperMaze-Small-v0", "paper")
    assert [tuple(weight.shape[:2]) for weight in model.policy.decoder.parameters() if weight.ndim == 4] == [
        (256, 512),
        (512, 256),
        (256, 128),
        (128, 64),
        (64, 1),
    ]
    assert [tuple(weight.shape) for weight in model.q_net.heads.weights] == [
        (5, 256, 512),
        (5, 512, 256),
        (5, 256, 256),
    ]
    assert model.policy.decoder(model.q_net.reward.weight).shape == (1, 84 * 84)


@pytest.mark.parametrize("observation", ["vector", "pixels"])
def test_maze_is_valid_env(observation):
    for name, best in (("Small", -1.5), ("Medium", -5.0), ("Rooms", None)):
        maze = gym.make(f"PaperMaze-{name}-v0", observation=observation).unwrapped
        check_env(maze)
        assert len({maze.get_observation(cell).tobytes() for cell in maze.cells}) == len(maze.cells)
        assert best is None or maze.compute_optimal_values(1.0)[maze.starts[0]] == best


@pytest.mark.parametrize("observation", ["vector", "pixels"])
def test_maze_rewards_follow_layout(observation):
    maze = gym.make("PaperMaze-Small-v0", observation=observation, goal_reward=2)
    maze.reset()
    steps = [maze.step(action)[1:3] for action in (0, 2, 2, 1, 2, 1, 4, 1, 3)]  # a wall and the edge block a move
    assert steps == [(-0.5, False)] * 4 + [(-1.0, False)] + [(-0.5, False)] * 3 + [(2.0, True)]
    assert maze.action_space == spaces.Discrete(5)
