"""``load`` restores the changes made to a policy's layers, or ``save`` names them in a warning."""

import io
import warnings

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from sb3_paper_algos import DDPG2016, DQN2015, InputError
from sb3_paper_algos.serialization.archive import read_archive, write_archive
from sb3_paper_algos.serialization.observation_transforms import get_observation_transforms
from tests.small_models import SMALL_SETTINGS, RandomEnv, make_small_model

OBSERVATIONS = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


def create_model(**settings):
    return make_small_model("dqn2015", policy_kwargs={"net_arch": [8], "activation_fn": nn.LeakyReLU}, **settings)


def save_model(model):
    model.save(stream := io.BytesIO())
    return stream


def reload_without_warnings(model, **overrides):
    with warnings.catch_warnings(action="error"):
        return type(model).load(save_model(model), **overrides)


def set_layer(index, layer):
    return lambda model: model.q_net.q_net.__setitem__(index, layer)


def set_slope(model):
    model.q_net.q_net[1].negative_slope = 0.9


class CustomActivation(nn.Tanh):
    pass


@pytest.mark.parametrize(
    "change",
    [set_slope, set_layer(1, nn.Hardtanh(-0.1, 0.2)), lambda model: model.q_net.q_net.append(nn.Softplus(beta=3))],
    ids=["attribute", "replaced layer", "appended layer"],
)
def test_layer_change_survives_two_round_trips(change):
    model = create_model()
    original_values = model.policy.action_values(OBSERVATIONS).copy()
    change(model)
    expected = model.policy.action_values(OBSERVATIONS)
    loaded = reload_without_warnings(reload_without_warnings(model))
    assert not np.allclose(expected, original_values)
    np.testing.assert_allclose(loaded.policy.action_values(OBSERVATIONS), expected, atol=1e-6)


def test_frozen_parameter_stays_frozen():
    model = create_model()
    model.q_net.q_net[0].weight.requires_grad_(False)
    layer = reload_without_warnings(model).q_net.q_net[0]
    assert (layer.weight.requires_grad, layer.bias.requires_grad) == (False, True)


def test_compiled_network_loads_uncompiled():
    model = create_model()
    set_slope(model)
    model.policy.q_net = th.compile(model.q_net, backend="eager")
    assert reload_without_warnings(model, seed=1).q_net.q_net[1].negative_slope == 0.9


UNRESTORABLE_CHANGES = {
    "hooks of policy.q_net": lambda model: model.q_net.register_forward_hook(lambda *_: None),
    "class of policy.q_net.q_net.1": set_layer(1, CustomActivation()),
    "method forward of policy.q_net": lambda model: setattr(model.q_net, "forward", abs),
}


@pytest.mark.parametrize("description", UNRESTORABLE_CHANGES)
def test_unrestorable_change_is_named_in_warnings(description):
    UNRESTORABLE_CHANGES[description](model := create_model())
    with pytest.warns(UserWarning, match=f"cannot hold the change of the {description}"):
        stream = save_model(model)
    with pytest.warns(UserWarning, match=f"differs from the saved one in the {description}"):
        DQN2015.load(stream)


def test_save_warns_about_resized_layer():
    set_layer(2, nn.Linear(8, 5))(model := create_model())
    with pytest.warns(UserWarning, match=r"the shape of policy\.q_net\.q_net\.2\.weight"):
        save_model(model)


def test_change_in_setup_model_causes_no_warning():
    class CustomDQN(DQN2015):
        def _setup_model(self):
            super()._setup_model()
            self.q_net.q_net[1] = CustomActivation()

    assert type(reload_without_warnings(CustomDQN("MlpPolicy", RandomEnv())).q_net.q_net[1]) is CustomActivation


@pytest.mark.filterwarnings("ignore:.*epsilon")
@pytest.mark.parametrize("algo", SMALL_SETTINGS)
def test_training_changes_no_layer(algo):
    changes = read_archive(save_model(make_small_model(algo).learn(24))).data["layer_changes"]
    assert changes == {"layers": {}, "requires_grad": {}, "unrestorable": []}


def test_policy_kwargs_override_replaced_layer():
    set_layer(1, nn.Tanh())(model := create_model())
    assert type(reload_without_warnings(model, policy_kwargs={"activation_fn": nn.ELU}).q_net.q_net[1]) is nn.ELU


def test_setting_overrides_layer_attribute():
    model = make_small_model("ddpg2016", batch_norm=True)
    model.batch_norm_momentum = 0.5
    loaded = DDPG2016.load(save_model(model), batch_norm_momentum=0.25)
    assert {vars(layer)["momentum"] for layer in loaded.policy.modules() if "momentum" in vars(layer)} == {0.25}


def save_with_edited_layer(**fields):
    set_layer(1, nn.Tanh())(model := create_model())
    archive = read_archive(save_model(model))
    archive.data["layer_changes"]["layers"]["q_net.q_net.1"] |= fields
    write_archive(stream := io.BytesIO(), archive)
    return stream


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"new_class": "collections.Counter"}, "not on the allow-list"),
        ({"new_class": "torch.optim.SGD"}, "expected a subclass of torch.nn.Module"),
        ({"attributes": {"function": nn.Tanh}}, "expected plain data"),
        ({"attributes": 1}, "damaged"),
    ],
)
def test_invalid_layer_change_is_rejected(fields, message):
    with pytest.raises(InputError, match=message):
        DQN2015.load(save_with_edited_layer(**fields))


def test_stored_attribute_cannot_shadow_method():
    with pytest.warns(UserWarning, match=r"q_net\.1\.forward"):
        assert callable(DQN2015.load(save_with_edited_layer(attributes={"forward": 1})).q_net.q_net[1].forward)


def test_set_parameters_adopts_observation_statistics():
    trained, fresh = (create_model(env=VecNormalize(DummyVecEnv([RandomEnv]))) for _ in range(2))
    trained.env.obs_rms.mean += 5
    fresh.set_parameters(save_model(trained))
    (layer,) = get_observation_transforms(fresh)["layers"]
    assert layer["statistics"]["mean"].tolist() == [5, 5, 5]
