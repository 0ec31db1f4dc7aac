import copy
import os
import subprocess
import sys
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_paper_algos import InputError
from sb3_paper_algos.kernels import matmul, openmp
from sb3_paper_algos.optim.gradient_step import apply_gradient_step
from sb3_paper_algos.tracing.inference import Inference
from sb3_paper_algos.tracing.traced_function import TracedFunction


def build_mlp(*widths, norm=False):
    layers = []
    for input_size, output_size in pairwise(widths):
        layers += [nn.Linear(input_size, output_size), *[nn.BatchNorm1d(output_size)] * norm, nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 3))


def build_cnn(*extra):
    layers = [nn.Conv2d(4, 32, 8, 4), *extra, nn.ReLU(inplace=True), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, build_mlp(64 * 81, 256)).to(memory_format=th.channels_last)


NETWORKS = {
    "small": (lambda: build_mlp(5, 64, 64), (64, 5)),
    "medium, batch norm": (lambda: build_mlp(17, 400, 300, norm=True), (64, 17)),
    "large batch": (lambda: build_mlp(8, 512, 512, norm=True), (512, 8)),
    "other layers": (
        lambda: nn.Sequential(nn.Linear(5, 9), nn.LayerNorm(9), nn.GELU(), nn.Dropout(), nn.Tanh(), build_mlp(9)),
        (7, 5),
    ),
    "convolutional": (build_cnn, (16, 4, 84, 84)),
    "convolutional, batch norm": (lambda: build_cnn(nn.BatchNorm2d(32)), (16, 4, 84, 84)),
}


def train_network(network, shape, execution_mode, retrace=False):
    th.manual_seed(1)
    x, y, column = th.empty(shape), th.empty(shape[0]), th.zeros(shape[0], 1, dtype=th.long)
    x = x.to(memory_format=th.channels_last) if x.ndim == 4 else x
    optimizer = th.optim.SGD(network.parameters(), 1.0)

    def update(run_eagerly):
        q = network(x)
        loss = nn.functional.huber_loss(q.gather(1, column).view(-1), y + q.detach().amax(1), reduction="sum") / len(y)
        apply_gradient_step(loss, optimizer, run_eagerly)
        return loss

    traced_function, losses = TracedFunction(update, network), []
    for step in range(4):
        x.uniform_(), y.normal_(), column.random_(3)
        optimizer.param_groups[0]["lr"] = 0.002 * (step + 1)
        traced_function = TracedFunction(update, network) if retrace else traced_function
        losses.append(traced_function(execution_mode).item())
    assert (traced_function.eager_reason is None) == (execution_mode == "auto")
    return losses, network.state_dict()


@cache
def train_seeded(name, execution_mode, retrace=False):
    build, shape = NETWORKS[name]
    th.manual_seed(0)
    return train_network(build(), shape, execution_mode, retrace)


@pytest.mark.parametrize("name", NETWORKS)
def test_replay_matches_eager_torch(name):
    th.testing.assert_close(train_seeded(name, "auto"), train_seeded(name, "eager"), atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("name", NETWORKS)
def test_retracing_is_bitwise_equal_to_replay(name):
    th.testing.assert_close(train_seeded(name, "auto"), train_seeded(name, "auto", retrace=True), atol=0, rtol=0)


@pytest.mark.parametrize("name", NETWORKS)
def test_inference_equals_eager_torch(name):
    build, shape = NETWORKS[name]
    network = build().eval()
    inference = Inference(network)
    for batch in (1, 1, 1, 130):
        x = th.rand(batch, *shape[1:])
        np.testing.assert_allclose(inference(x.numpy()), network(x).detach(), atol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda network: nn.utils.vector_to_parameters(
            th.randn(sum(p.numel() for p in network.parameters())), network.parameters()
        ),
        lambda network: network.load_state_dict(build_mlp(2, 4).state_dict()),
        lambda network: network.__setitem__(1, nn.Tanh()),
        lambda network: setattr(network[0], "bias", nn.Parameter(th.ones(4))),
        lambda network: network[2].register_forward_hook(lambda _, __, out: out + 1),
    ],
)
def test_inference_follows_network_change(change):
    network, x = build_mlp(2, 4), th.ones(1, 2)
    inference = Inference(network)
    with th.inference_mode():
        inference(x.numpy())
    change(network)
    np.testing.assert_allclose(inference(x.numpy()), network(x).detach(), atol=1e-5)


class Branching(nn.Linear):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_data_dependent_branch_runs_eagerly():
    assert Inference(Branching(1, 1))(np.float32([[-2]])) == 2


def test_recorded_mode_rejects_data_dependent_branch():
    with pytest.raises(InputError, match="eager"):
        Inference(Branching(1, 1))(np.float32([[-2]]), "recorded")


@pytest.mark.parametrize("name", ["medium, batch norm", "large batch"])
def test_multithreaded_update_is_bitwise_equal(name, monkeypatch):
    build, shape = NETWORKS[name]
    network, launches = build(), []
    monkeypatch.setattr(matmul, "uses_avx512", lambda: True)
    single_threaded = train_network(copy.deepcopy(network), shape, "auto")
    launch = openmp._omp_parallel
    monkeypatch.setattr(openmp, "_omp_parallel", lambda *arguments: launches.append(launch(*arguments[:2], 3, 0)))
    monkeypatch.setattr(th, "get_num_threads", lambda: 3)
    th.testing.assert_close(train_network(network, shape, "auto"), single_threaded, atol=0, rtol=0)
    assert launches


def test_training_needs_neither_compiler_nor_dynamo(tmp_path):
    script = (
        "import sys, sb3_paper_algos as paper;"
        "model = paper.DDPG2016('MlpPolicy', 'Pendulum-v1', device='cpu').learn(70);"
        "assert model._n_updates and not model._traced_updates['_update'][1].eager_reason;"
        "assert 'torch._dynamo' not in sys.modules"
    )
    environment = os.environ | {"PATH": "", "CC": "none", "CXX": "none", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0
