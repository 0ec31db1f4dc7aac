"""Every layer that a config may name computes in a trace what it computes in plain torch."""

import copy

import pytest
import torch as th
from sb3_contrib.common.torch_layers import BatchRenorm1d
from torch import nn

from sb3_paper_algos.tracing.traced_function import TracedFunction

WIDTH = 6
ARGUMENTS = {
    "Threshold": (0.1, -2.0),
    "Softmax": (1,),
    "Softmin": (1,),
    "LogSoftmax": (1,),
    "GLU": (1,),
    "GroupNorm": (2, WIDTH),
    "LayerNorm": (WIDTH,),
    "RMSNorm": (WIDTH,),
    "LocalResponseNorm": (2,),
    "CrossMapLRN2d": (3,),
}
RANKS = {"1d": 3, "2d": 4, "3d": 5}
SOURCES = [
    getattr(nn.modules, name) for name in ("activation", "dropout", "normalization", "batchnorm", "instancenorm")
]
LAYER_NAMES = [name for source in SOURCES for name in source.__all__ if name != "MultiheadAttention"]


def build_layer(name):
    """The layer, and the number of its input's axes."""
    if name == "BatchRenorm1d":
        return BatchRenorm1d(WIDTH, warmup_steps=1), 2
    is_norm = ("BatchNorm" in name or "InstanceNorm" in name) and "Lazy" not in name
    keywords = {"affine": True, "track_running_stats": True} if is_norm else {}
    layer = getattr(nn, name)(*ARGUMENTS.get(name, (WIDTH,) * is_norm), **keywords)
    return layer, 2 if name == "BatchNorm1d" else 3 if name == "LocalResponseNorm" else RANKS.get(name[-2:], 2)


def compute_values_and_gradients(network, rank, execution_mode, change=lambda step: None):
    th.manual_seed(0)
    x = th.empty((WIDTH,) * rank)

    def compute(_):
        output = network(x)
        return output.detach(), th.autograd.grad(output.sin().sum(), list(network.parameters()))

    traced_function, results = TracedFunction(compute, network), []
    for step in range(5):
        change(step)
        x.normal_(0, 2)
        results.append(copy.deepcopy((traced_function(execution_mode), network.state_dict())))
    return results, traced_function


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", [*LAYER_NAMES, "BatchRenorm1d"])
def test_layer_equals_plain_torch(name, training):
    def compute(execution_mode):
        th.manual_seed(0)
        layer, rank = build_layer(name)
        network = nn.Sequential(nn.Linear(WIDTH, WIDTH), layer).train(training)
        network(th.ones((WIDTH,) * rank))  # a lazy layer gets its shapes
        return compute_values_and_gradients(network, rank, execution_mode)

    (actual, traced_function), (expected, _) = compute("auto"), compute("eager")
    th.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)
    assert (traced_function.eager_reason is None) == (name != "BatchRenorm1d")  # it branches on its step count


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(WIDTH, momentum=None),
        nn.BatchNorm1d(WIDTH, affine=False),
        nn.BatchNorm1d(WIDTH, track_running_stats=False),
        nn.RReLU(inplace=True),
        nn.Dropout(inplace=True),
        nn.ELU(inplace=True),
        nn.GELU("tanh"),
        nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, 2)),
    ],
    ids=lambda layer: "".join(str(layer).split())[:50],
)
def test_layer_option_equals_plain_torch(layer):
    network = nn.Sequential(nn.Linear(WIDTH, WIDTH), layer)
    actual, expected = (
        compute_values_and_gradients(copy.deepcopy(network), 2, execution_mode)[0]
        for execution_mode in ("auto", "eager")
    )
    th.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


ANNEALED = [
    (nn.Dropout(), "p"),
    (nn.LeakyReLU(inplace=True), "negative_slope"),
    (nn.BatchNorm1d(WIDTH), "momentum"),
    (nn.RMSNorm(WIDTH, 0.1), "eps"),
]


def anneal_layer(layer, name, execution_mode):
    network = nn.Sequential(nn.Linear(WIDTH, WIDTH), copy.deepcopy(layer), nn.Linear(WIDTH, 2))
    th.manual_seed(0)
    for parameter in network.parameters():
        parameter.data.normal_()
    return compute_values_and_gradients(
        network, 2, execution_mode, lambda step: setattr(network[1], name, 0.8 - 0.2 * step)
    )


@pytest.mark.parametrize(("layer", "name"), ANNEALED, ids=[name for _, name in ANNEALED])
def test_annealed_hyperparameter_needs_one_new_trace(layer, name):
    (actual, traced_function), (expected, _) = (
        anneal_layer(layer, name, execution_mode) for execution_mode in ("auto", "eager")
    )
    th.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)
    assert (traced_function.trace_count, traced_function.eager_reason) == (2, None)


@pytest.mark.parametrize(("layer", "name"), ANNEALED, ids=[name for _, name in ANNEALED])
def test_annealed_layer_is_bitwise_equal_to_new_trace(layer, name, monkeypatch):
    """A resumed run does not know that the hyperparameter has changed before."""
    actual, _ = anneal_layer(layer, name, "auto")
    monkeypatch.setattr("sb3_paper_algos.tracing.traced_function.SHAPE_PRESERVING_LAYERS", ())
    expected, traced_function = anneal_layer(layer, name, "auto")
    th.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert traced_function.trace_count == 5
