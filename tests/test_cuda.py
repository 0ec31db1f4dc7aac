"""GPU tests. If a GPU is available, every other test that does not set ``device`` uses it too."""

import pytest
import torch as th
from gymnasium import spaces

from sb3_paper_algos import Adam
from tests.isolation import run_isolated
from tests.small_models import (
    IMAGE_SPACE,
    VECTOR_SPACE,
    get_weights,
    is_bitwise_equal,
    make_random_env,
    make_small_model,
)
from tests.test_contract import ALL_ALGORITHMS

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
GRADIENT_ALGORITHMS = [algo for algo in ALL_ALGORITHMS if algo != "mfec"]
SPACE_BY_POLICY = {
    "MlpPolicy": VECTOR_SPACE,
    "CnnPolicy": IMAGE_SPACE,
    "MultiInputPolicy": spaces.Dict(a=VECTOR_SPACE, b=spaces.Discrete(3)),
}


@pytest.mark.parametrize("policy", SPACE_BY_POLICY)
@pytest.mark.parametrize("algo", GRADIENT_ALGORITHMS)
def test_cuda_graphs_are_bitwise_equal_to_eager(algo, policy, monkeypatch):
    launches, replay = [], th.cuda.CUDAGraph.replay
    monkeypatch.setattr(th.cuda.CUDAGraph, "replay", lambda graph: (launches.append(1), replay(graph)))

    def train_model(mode):
        launches.clear()
        settings = {"device": "cuda", "update_route": mode, "learning_rate": lambda remaining: 1e-3 * remaining}
        return get_weights(
            make_small_model(algo, make_random_env(algo, SPACE_BY_POLICY[policy]), policy, **settings).learn(80)
        ), len(launches)

    (eager_weights, eager_launch_count), (graph_weights, graph_launch_count) = train_model("eager"), train_model("auto")
    assert is_bitwise_equal(eager_weights, graph_weights) and graph_launch_count > eager_launch_count


@pytest.mark.parametrize("algo", ALL_ALGORITHMS)
def test_gpu_training_matches_cpu(algo, tmp_path):
    # The gradient of a bias before batch norm is rounding error, which Adam amplifies.
    settings = {"batch_norm": False} if algo == "ddpg2016" else {}
    on_cpu, on_gpu = (make_small_model(algo, device=device, **settings).learn(40) for device in ("cpu", "cuda"))
    th.testing.assert_close(get_weights(on_gpu), get_weights(on_cpu), check_device=False, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("algo", ALL_ALGORITHMS)
def test_model_file_loads_on_other_device(algo, tmp_path):
    for device, other_device in (("cpu", "cuda"), ("cuda", "cpu")):
        model = make_small_model(algo, device=device).learn(40)
        model.save(tmp_path / other_device)
        loaded = type(model).load(tmp_path / other_device, make_random_env(algo), device=other_device)
        th.testing.assert_close(get_weights(loaded), get_weights(model), check_device=False, atol=0, rtol=0)
        assert loaded.learn(40)._n_updates > model._n_updates


def test_live_autograd_graph_does_not_affect_training():
    model = make_small_model("dqn2015", device="cuda")
    output = model.q_net(th.zeros(1, 3, device="cuda"))
    assert is_bitwise_equal(
        get_weights(model.learn(60)), get_weights(make_small_model("dqn2015", device="cuda").learn(60))
    )
    assert output.requires_grad


@pytest.mark.parametrize("decoupled", [False, True])
def test_adam_matches_torch_with_changing_learning_rate(decoupled):
    th.manual_seed(0)
    initial, settings = th.randn(30, 20, device="cuda"), {"weight_decay": 0.1, "decoupled_weight_decay": decoupled}
    parameter, expected = th.nn.Parameter(initial.clone()), th.nn.Parameter(initial.clone())
    optimizers = Adam([parameter], **settings), th.optim.Adam([expected], **settings)
    parameter.grad = expected.grad = th.empty_like(initial)
    for step in range(1, 6):
        parameter.grad.uniform_(1, 2)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1 / step
            optimizer.step()
    th.testing.assert_close(parameter, expected)


def test_gorila_workers_use_one_gpu(tmp_path):
    run_isolated("gorila_on_a_gpu", tmp_path)
