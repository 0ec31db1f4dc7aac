"""The properties of a model's networks and optimizers that their state dicts omit."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch as th
from torch.nn.modules.lazy import LazyModuleMixin

from sb3_paper_algos.kernels.torch_internals import (
    COMPILED_MODULE_NAME,
    MODULE_HOOK_TABLES,
    OPTIMIZER_HOOK_TABLES,
    TENSOR_HOOK_TABLES,
    is_scheduler_wrapper,
)
from sb3_paper_algos.serialization.setting_values import copy_value, find_changed_values
from sb3_paper_algos.settings import get_package_base_class
from sb3_paper_algos.stateful import is_plain_data

MODULE_INTERNALS = frozenset(vars(th.nn.Module()))
_HOOK_TABLES = tuple(dict.fromkeys((*MODULE_HOOK_TABLES, *TENSOR_HOOK_TABLES, *OPTIMIZER_HOOK_TABLES)))

# An aspect such as "class" or "hooks", and the attribute path of a module, a parameter or an optimizer in the model.
StructureKey = tuple[str, str]


class NetworkSnapshot:
    """A copy of the properties at one point in time.

    :ivar layer_types: The class of each module, by its name in the policy.
    :ivar attributes: Each module's attributes that hold plain data.
    :ivar requires_grad: The flag of each parameter, by its name in the policy.
    :ivar structure: Classes, hooks, replaced methods, parameter shapes and parameter group sizes.
    """

    def __init__(self, model: Any) -> None:
        modules, parameters = list_modules(model.policy), list_parameters(model.policy)
        self.layer_types = {name: type(module) for name, module in modules.items()}
        self.attributes = copy_value({name: _read_plain_attributes(module) for name, module in modules.items()})
        self.requires_grad = {name: parameter.requires_grad for name, parameter in parameters.items()}
        members = {get_layer_path(name): member for name, member in (modules | parameters).items()}
        self.structure = {
            (aspect, path): value
            for path, member in (members | get_optimizers(model)).items()
            for aspect, value in _iterate_aspects(member)
        }
        # The first forward pass changes the class, the hooks and the attributes of a lazy module.
        self._lazy_prefixes = tuple(
            f"{get_layer_path(name)}." for name, module in modules.items() if isinstance(module, LazyModuleMixin)
        )

    def find_structure_changes(self, current: NetworkSnapshot) -> list[StructureKey]:
        """Return the keys whose values differ. A replaced, added or removed member is listed by its class alone."""
        keys = [
            key
            for key in self.structure | current.structure
            if self.structure.get(key) != current.structure.get(key) and not self._is_lazy(key[1])
        ]
        return [(aspect, path) for aspect, path in keys if aspect == "class" or ("class", path) not in keys]

    def find_attribute_changes(self, current: NetworkSnapshot) -> dict[str, dict[str, Any]]:
        """Return each module's changed attributes; for a replaced or added module, all of its attributes."""
        return {
            name: find_changed_values(self.attributes[name], attributes)
            if self.layer_types.get(name) is current.layer_types[name]
            else dict(attributes)
            for name, attributes in current.attributes.items()
            if not self._is_lazy(get_layer_path(name))
        }

    def _is_lazy(self, path: str) -> bool:
        return f"{path}.".startswith(self._lazy_prefixes)


def get_layer_path(name: str) -> str:
    """Return the attribute path, from the model, of the policy's module or parameter ``name``."""
    return f"policy.{name}".rstrip(".")


def format_structure_key(key: StructureKey) -> str:
    return f"the {key[0]} of {key[1]}"


def strip_compiled_name(name: str) -> str:
    """Return the name that a module or tensor would have without ``torch.compile`` wrappers."""
    return ".".join(component for component in name.split(".") if component != COMPILED_MODULE_NAME)


def list_modules(policy: th.nn.Module) -> dict[str, th.nn.Module]:
    """Return the modules under each of their names. A compiled module replaces its wrapper."""
    return {strip_compiled_name(name): module for name, module in policy.named_modules(remove_duplicate=False)}


def list_parameters(policy: th.nn.Module) -> dict[str, th.nn.Parameter]:
    return {strip_compiled_name(name): parameter for name, parameter in policy.named_parameters()}


def get_state_dict_owners(model: Any) -> dict[str, Any]:
    return {name: attrgetter(name)(model) for name in model._get_torch_save_params()[0]}


def get_optimizers(model: Any) -> dict[str, th.optim.Optimizer]:
    optimizers = {}
    for name in model._get_torch_save_params()[0]:
        with suppress(AttributeError):  # a subclass may create it after its base class's `_setup_model`
            if isinstance(owner := attrgetter(name)(model), th.optim.Optimizer):
                optimizers[name] = owner
    return optimizers


def _read_plain_attributes(module: th.nn.Module) -> dict[str, Any]:
    names = vars(module).keys() - MODULE_INTERNALS
    cls: type = type(module)
    if _is_package_class(cls):  # its private attributes are caches
        names = {name for name in names if not name.startswith("_")}
    return {name: value for name, value in vars(module).items() if name in names and is_plain_data(value)}


@functools.lru_cache(maxsize=256)
def _is_package_class(cls: type) -> bool:
    return get_package_base_class(cls) is cls


def _iterate_aspects(member: Any) -> Iterator[tuple[str, Any]]:
    yield "class", type(member)
    if isinstance(member, th.optim.Optimizer):
        yield "parameter groups", [len(group["params"]) for group in member.param_groups]
    if isinstance(member, th.Tensor) and not th.nn.parameter.is_lazy(member):
        yield "shape", member.shape
    if hooks := [hook for table in _HOOK_TABLES for hook in (getattr(member, table, None) or {}).values()]:
        yield "hooks", hooks
    for name, value in vars(member).items():
        if callable(value) and callable(getattr(type(member), name, None)) and not is_scheduler_wrapper(value):
            yield f"method {name}", value
