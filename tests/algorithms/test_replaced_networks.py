import copy

import pytest
import torch as th
from torch.nn.utils import prune

from sb3_paper_algos import InputError
from tests.small_models import make_small_model


@pytest.mark.parametrize(
    ("algo", "settings", "name", "is_shared"),
    [
        ("dqn2013", {}, "q_net", True),
        ("dqn2015", {}, "q_net", False),
        ("ddpg2016", {"target_networks": False}, "critic", True),
    ],
)
def test_replaced_network_replaces_shared_target(algo, settings, name, is_shared):
    model = make_small_model(algo, **settings)
    network = copy.deepcopy(getattr(model, name))
    setattr(model.policy, name, network)
    assert (getattr(model, f"{name}_target") is network) == is_shared


def test_target_update_pairs_reordered_parameters_by_name():
    model = make_small_model("dqn2015", target_update_interval=4, learning_rate=0.0)
    prune.remove(prune.l1_unstructured(model.q_net.q_net[0], "weight", 0.5), "weight")
    model.learn(12)
    th.testing.assert_close(model.q_net_target.state_dict(), model.q_net.state_dict(), atol=0, rtol=0)


def test_target_update_rejects_networks_of_different_shapes():
    model = make_small_model("dqn2015", target_update_interval=4)
    model.q_net.q_net[-1] = th.nn.Linear(64, 3, bias=False, device=model.device)
    with pytest.raises(InputError, match=r"\('q_net.4.bias', 3\).*apply the same change to both"):
        model.learn(4)


def test_assigned_option_is_validated():
    model = make_small_model("dqn2015")
    with pytest.raises(InputError, match="target_update_unit must be 'steps' or 'updates'"):
        model.target_update_unit = "step"
    assert model.target_update_unit == "steps"


def test_assigned_exploration_steps_override_exploration_fraction():
    model = make_small_model("dqn2015", exploration_fraction=1.0)
    model.exploration_steps = 10
    assert model.learn(100, lambda *_: model.num_timesteps < 30).exploration_rate == 0.1
