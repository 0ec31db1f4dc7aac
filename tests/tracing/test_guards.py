"""Whatever a user changes, tracing gives the results of plain torch."""

from functools import cache

import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_paper_algos import Adam
from sb3_paper_algos.tracing import traced_function
from sb3_paper_algos.tracing.guards import Guards
from sb3_paper_algos.tracing.tracer import OpTracer
from tests.small_models import SMALL_SETTINGS, get_traced_functions, get_weights, make_small_model
from tests.tracing.mutations import MUTATIONS, Patch

TRACING_ALGORITHMS = [algo for algo in SMALL_SETTINGS if algo != "mfec"]
OBS = np.float32([[0.5, -1, 0.2]])
GUARD_KINDS = [
    *("attribute", "class", "class method", "global", "global hook", "instance method", "module hook", "optimizer"),
    *("parameter", "requires_grad", "submodule", "table", "tensor hook", "tensor memory"),
]

pytestmark = pytest.mark.filterwarnings("ignore:.*made no update")


def build_model(algo, execution_mode):
    """For the reference, `execution_mode` is "eager" and the optimizers are torch's own."""
    keywords = SMALL_SETTINGS[algo].get("policy_kwargs", {}) | {"net_arch": [6, 5], "activation_fn": nn.ELU}
    # A large eps keeps Adam from amplifying gradients that are only rounding errors.
    keywords |= {"optimizer_class": Adam, "optimizer_kwargs": {"eps": 0.01}}
    settings = (
        {"n_steps": 2} if "learning_starts" not in SMALL_SETTINGS[algo] and algo != "ddpg2016" else {"train_freq": 2}
    )
    settings |= {"reward_updates_decay": 1, "reward_updates": 1, "reward_interval_steps": 4} if algo == "dsr" else {}
    model = make_small_model(
        algo, policy_kwargs=keywords, learning_rate=0.01, update_route=execution_mode, device="cpu", **settings
    )
    for module in model.policy.modules() if execution_mode == "eager" else []:
        for name, optimizer in vars(module).items():
            if isinstance(optimizer, Adam):
                vars(module)[name] = th.optim.Adam([dict(group) for group in optimizer.param_groups])
    return model.learn(12)


def observe_model(model):
    outputs = model.policy.inference(OBS, model.update_route)
    return get_weights(model) | {"outputs": th.from_numpy(outputs)}


def learn_with_mutations(model, mutations, patch, is_during_learn):
    def apply_mutations(*_):
        while pending:
            pending.pop(0)(model, patch)
        return True

    pending = list(mutations)
    if not is_during_learn:
        apply_mutations()
    model.learn(4, apply_mutations, reset_num_timesteps=False)


def generate_states(algo, execution_mode, seed):
    """Apply every mutation in a random order, each for a few updates. Yield the state after each."""
    rng, model = np.random.default_rng(seed), build_model(algo, execution_mode)
    for name in rng.permutation(list(MUTATIONS)).tolist():
        with Patch() as patch:
            learn_with_mutations(model, [MUTATIONS[name]], patch, is_during_learn=rng.random() < 0.5)
            state = observe_model(model)
        yield name, state
        yield f"undoing {name}", observe_model(model.learn(2, reset_num_timesteps=False))
    assert all(
        (function.eager_reason is None) == (execution_mode == "auto") for function in get_traced_functions(model)
    )


@cache
def get_reference_states(algo, seed):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(OpTracer, "__enter__", lambda _: pytest.fail("the reference is traced"))
        return list(generate_states(algo, "eager", seed))


def check_against_reference(algo, seed):
    expected_states = get_reference_states(algo, seed)
    for (name, state), (_, expected) in zip(generate_states(algo, "auto", seed), expected_states, strict=True):
        th.testing.assert_close(state, expected, atol=1e-4, rtol=1e-3, msg=lambda text, name=name: f"{name}: {text}")


@pytest.fixture
def unlimited_traces(monkeypatch):
    """Otherwise so many changes would make tracing fall back to eager execution, and hide a missing guard."""
    monkeypatch.setattr(traced_function, "MAX_TRACE_BURST", 10**6)


@pytest.mark.parametrize(("seed", "algo"), list(enumerate(TRACING_ALGORITHMS)))
def test_random_mutations_equal_plain_torch(seed, algo, unlimited_traces):
    check_against_reference(algo, seed)


@pytest.mark.parametrize("kind", GUARD_KINDS)
def test_random_mutations_detect_missing_guard(kind, unlimited_traces, monkeypatch):
    add_guard = Guards.add_condition
    monkeypatch.setattr(
        Guards, "add_condition", lambda self, name, *rest: None if name == kind else add_guard(self, name, *rest)
    )
    with pytest.raises(AssertionError, match="not close"):
        check_against_reference("dqn2015", TRACING_ALGORITHMS.index("dqn2015"))
