"""A user's changes to the parent's model take effect in the worker processes."""

import functools

import pytest
import torch as th
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sb3_paper_algos import A3C
from sb3_paper_algos.algorithms.asynchronous.networks import PolicyValueNetwork
from tests.small_models import get_weights, is_bitwise_equal, make_random_env, make_small_model


def learn_with_change(model, change):
    """The weights after a callback's ``change`` has reached every worker, and the weights 2,000 steps later."""
    snapshots = []

    def callback(*_):
        if model.num_timesteps == 100:
            change(model)
        if model.num_timesteps == 2500:  # the workers run at most 1,024 steps ahead, and a report holds 256
            snapshots.append(get_weights(model))
        return True

    after = get_weights(model.learn(4500, callback))
    return snapshots[0], after


def assert_only_value_head_is_constant(before, after):
    constant = [name for name in before if th.equal(before[name], after[name])]
    assert constant == ["network.value_head.weight", "network.value_head.bias"]


def detach_value_head(module, _inputs, output):
    return output.detach() if getattr(module, "out_features", 0) == 1 else None


def patch_forward_to_detach_values(monkeypatch):
    forward = PolicyValueNetwork.forward

    @functools.wraps(forward)
    def detach_values(self, obs, lstm_state, is_acting=False):
        outputs, values = forward(self, obs, lstm_state, is_acting)
        return outputs, values if is_acting else values.detach()

    monkeypatch.setattr(PolicyValueNetwork, "forward", detach_values)


def test_layer_frozen_before_learn_stays_constant():
    model = make_small_model("a3c", n_workers=2)
    model.policy.network.value_head.requires_grad_(False)
    assert_only_value_head_is_constant(get_weights(model), get_weights(model.learn(300)))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "vf_coef", 0.0),
        lambda model: model.policy.network.value_head.requires_grad_(False),
        lambda model: setattr(model.policy.network, "value_head", th.nn.Linear(64, 1).requires_grad_(False)),
    ],
    ids=["coefficient", "requires_grad", "replaced layer"],
)
def test_callback_change_reaches_workers(change):
    assert_only_value_head_is_constant(*learn_with_change(make_small_model("a3c", n_workers=2), change))


def test_global_module_hook_from_callback_reaches_workers(request):
    def register_hook(_model):
        request.addfinalizer(register_module_forward_hook(detach_value_head).remove)

    assert_only_value_head_is_constant(*learn_with_change(make_small_model("a3c", n_workers=2), register_hook))


def test_global_optimizer_hook_reaches_workers():
    model = make_small_model("a3c", n_workers=2)
    with register_optimizer_step_pre_hook(lambda optimizer, *_: optimizer.param_groups[0].update(lr=0.0)):
        assert is_bitwise_equal(get_weights(model), get_weights(model.learn(300)))
    assert model._n_updates > 0


def test_method_patched_in_callback_reaches_workers(monkeypatch):
    model = make_small_model("a3c", n_workers=2)
    assert_only_value_head_is_constant(*learn_with_change(model, lambda _: patch_forward_to_detach_values(monkeypatch)))


def test_workers_continue_from_in_process_training():
    model = make_small_model("a3c").learn(20)
    model.n_workers = 2
    assert not is_bitwise_equal(get_weights(model), get_weights(model.learn(100)))


class WeightedA3C(A3C):
    value_weight = 1.0

    def _losses(self, *args):
        self.vf_coef = self.value_weight
        return super()._losses(*args)


def test_subclass_attribute_reaches_workers():
    model = WeightedA3C("MlpPolicy", make_random_env("a3c"), n_workers=2, learning_rate=7e-4, seed=0)
    assert_only_value_head_is_constant(*learn_with_change(model, lambda model: setattr(model, "value_weight", 0.0)))


def test_weights_written_in_callback_reach_workers():
    model = make_small_model("async_q", n_workers=2, learning_rate=0.0)
    _, after = learn_with_change(model, lambda model: model.q_net.q_net[0].bias.data.fill_(3))
    assert (after["q_net.q_net.0.bias"] == 3).all()
