"""Changes that a user can make to a model. Each takes the model and a ``Patch``. Undoing one is a change too."""

import copy
from collections import OrderedDict
from contextlib import ExitStack

import torch as th
from torch import nn

from sb3_paper_algos.equations import td

MUTATIONS = {}


def mutation(function):
    MUTATIONS[function.__name__] = function
    return function


class Patch(ExitStack):
    """Undoes its changes on exit."""

    def setattr(self, target, name, value):
        self.callback(setattr, target, name, getattr(target, name))
        setattr(target, name, value)

    def setitem(self, mapping, key, value):
        self.callback(*(mapping.__setitem__, key, mapping[key]) if key in mapping else (mapping.pop, key))
        mapping[key] = value


def get_network_name(model):
    return next(name for name in ("q_net", "actor", "network") if hasattr(model.policy, name))


def get_network(model):
    return getattr(model.policy, get_network_name(model))


def find_layer(model, cls):
    return next(module for module in get_network(model).modules() if isinstance(module, cls))


def get_optimizer_owner(model):
    return getattr(model.policy, "actor", model.policy)


def get_optimizer(model):
    return get_optimizer_owner(model).optimizer


def get_trained_weight(model):
    return get_optimizer(model).param_groups[0]["params"][-1]


@mutation
def change_coefficients(model, patch):
    values = {"gamma": 0.5, "ent_coef": 2.0, "vf_coef": 3.0, "tau": 0.3, "max_grad_norm": 0.01}
    for name in values.keys() & vars(model).keys():
        patch.setattr(model, name, values[name])


@mutation
def change_options(model, patch):
    values = {"loss_reduction": "mean", "target_statistics": "copy", "successor_policy": "random"}
    values["loss"] = "squared" if vars(model).get("loss") == "huber" else "huber"
    for name in [name for name in values if hasattr(model, name)]:
        patch.setattr(model, name, values[name])


@mutation
def change_batch_size(model, patch):
    patch.setattr(model, "batch_size", 5)


@mutation
def change_layer_number(model, patch):
    patch.setattr(find_layer(model, nn.ELU), "alpha", 3.0)


@mutation
def change_batch_norm(model, patch):
    for layer in [module for module in model.policy.modules() if isinstance(module, nn.BatchNorm1d)]:
        patch.setattr(layer, "momentum", 0.6)


@mutation
def replace_instance_method(model, patch):
    name = next(name for name in ("_td_target", "_losses", "_update") if hasattr(model, name))
    original = getattr(model, name)

    def scale_rewards(*arguments):
        return original(
            *(
                x._replace(reward=x.reward * 0, discount=x.discount * 0) if isinstance(x, tuple) else x
                for x in arguments
            )
        )

    patch.setitem(vars(model), name, scale_rewards)


@mutation
def replace_layer_method(model, patch):
    patch.setitem(vars(find_layer(model, nn.ELU)), "forward", th.sin)


@mutation
def replace_class_method(model, patch):
    patch.setattr(nn.ELU, "forward", lambda self, x: x * (1 + model.num_timesteps % 3))


@mutation
def replace_layer_class(model, patch):
    layer = find_layer(model, nn.ELU)
    layer.__class__ = nn.Softsign
    patch.callback(setattr, layer, "__class__", nn.ELU)


@mutation
def replace_torch_function(model, patch):
    patch.setattr(nn.functional, "elu", lambda x, *_: x.tanh() * (1 + model.num_timesteps % 3))


@mutation
def replace_equation(model, patch):
    patch.setattr(td, "td_target", lambda reward, *_: reward * 0 + model.num_timesteps)


@mutation
def replace_layer(model, patch):
    layers = next(
        module for module in get_network(model).modules() if any(type(x) is nn.ELU for x in module.children())
    )
    name = next(name for name, layer in layers.named_children() if type(layer) is nn.ELU)
    patch.setattr(layers, name, nn.Sigmoid())


@mutation
def replace_hook_table(model, patch):
    patch.setattr(find_layer(model, nn.ELU), "_forward_hooks", OrderedDict({0: lambda _, __, out: -out}))


@mutation
def replace_network(model, patch):
    network = copy.deepcopy(get_network(model))
    for weight in network.parameters():
        weight.data.mul_(-1)
    patch.setattr(model.policy, get_network_name(model), network)
    patch.setattr(get_optimizer_owner(model), "optimizer", th.optim.SGD(network.parameters(), 0.1))


@mutation
def replace_parameter(model, patch):
    layer = find_layer(model, nn.Linear)
    patch.setattr(layer, "bias", nn.Parameter(th.linspace(-1, 1, len(layer.bias))))


@mutation
def replace_tensor_memory(model, patch):
    weight = find_layer(model, nn.Linear).weight
    weight.data = -weight.data


@mutation
def write_weights(model, patch):
    model.policy.load_state_dict(
        {name: tensor // 1 if "num_" in name else 0.9 * tensor for name, tensor in model.policy.state_dict().items()}
    )


@mutation
def freeze_weight(model, patch):
    patch.callback(get_trained_weight(model).requires_grad_(False).requires_grad_, True)


@mutation
def freeze_network(model, patch):
    patch.callback(get_network(model).requires_grad_(False).requires_grad_, True)


@mutation
def switch_to_training_mode(model, patch):
    patch.callback(model.policy.train().eval)


@mutation
def replace_optimizer(model, patch):
    parameters = get_optimizer(model).param_groups[0]["params"]
    patch.setattr(get_optimizer_owner(model), "optimizer", th.optim.SGD(parameters[:2], 0.1, momentum=0.5))


@mutation
def remove_optimizer_parameter(model, patch):
    group = get_optimizer(model).param_groups[0]
    weight = group["params"][-1]
    patch.setitem(group, "params", group["params"][:-1])
    weight.data = weight.data.clone()  # so that the trace without the weight is the only valid one
    get_optimizer(model).state.pop(weight, None)  # `state_dict` fails on the state of a parameter that is in no group


@mutation
def clear_optimizer_state(model, patch):
    get_optimizer(model).state.clear()


@mutation
def reload_optimizer_state(model, patch):
    optimizer = get_optimizer(model)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


@mutation
def change_optimizer_constants(model, patch):
    patch.setitem(get_optimizer(model).param_groups[0], "weight_decay", 5.0)


@mutation
def add_optimizer_hook(model, patch):
    weight = get_trained_weight(model)
    patch.enter_context(get_optimizer(model).register_step_pre_hook(lambda *_: (weight.grad.neg_(), None)[1]))


@mutation
def add_forward_hook(model, patch):
    hook = find_layer(model, nn.Linear).register_forward_hook(lambda _, __, out: out + model.num_timesteps % 3)
    patch.enter_context(hook)


@mutation
def add_global_hook(model, patch):
    def scale_input(module, inputs):
        return inputs[0] * 2 if isinstance(module, nn.ELU) else None

    patch.enter_context(nn.modules.module.register_module_forward_pre_hook(scale_input))


@mutation
def add_tensor_hook(model, patch):
    patch.enter_context(get_trained_weight(model).register_hook(lambda grad: -grad))
