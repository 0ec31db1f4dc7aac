"""Static analysis that finds everything that a traced function can read, and creates guards for it.

The search starts at one method of an algorithm or a policy. It follows the attribute names in the bytecode of each
method that it reaches, so a new attribute in this package's code is guarded without being listed anywhere. It may
guard more than is read, never less.
"""

import inspect
import numbers
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_paper_algos.kernels.torch_internals import (
    BUFFER_TABLE,
    FORWARD_HOOK_TABLES,
    GLOBAL_MODULE_HOOKS,
    GRADIENT_HOOKS,
    MODULE_CALL_METHODS,
    MODULE_HOOK_TABLES,
    PARAMETER_TABLE,
    SUBMODULE_TABLE,
    get_tensor_hooks,
)
from sb3_paper_algos.tracing.guards import Guards
from sb3_paper_algos.tracing.traceable import get_name_reads, is_model_function, is_traceable_method, is_user_callable

# What Python and torch call on a module without its caller naming it.
_IMPLICIT_NAMES = frozenset(
    {"forward", "train", "training", *MODULE_CALL_METHODS}
    | {"__call__", "__getattr__", "__getitem__", "__iter__", "__len__"}
)
_TABLES = {PARAMETER_TABLE: "parameter", BUFFER_TABLE: "parameter", SUBMODULE_TABLE: "submodule"}  # guard kinds
_BATCH_NORM_LAYERS = tuple(getattr(nn, name) for name in nn.modules.batchnorm.__all__)
_PLAIN_TYPES = (numbers.Number, str, th.device)
_DTYPES = (th.float32, th.float64, th.int64)  # the kernels can take NumPy views of these


class _UntraceableError(Exception):
    """The search has found something that requires eager execution."""


class Inspection:
    """The guards of ``owner``'s ``method``.

    :param has_gradients: False if the method runs under ``no_grad``, which needs fewer guards.
    :param accepts_user_code: Guard what a user's methods name, and accept that they may read more.
    :param live_attributes: For each layer that runs eagerly inside the trace, the scalars that need no guard.
    :ivar eager_reason: Why the method cannot be traced, or None. The guards then hold while that reason does.
    :ivar has_user_layers: Whether an accepted hook or method of a user's may change what a layer computes.
    :ivar scalars: The value of each scalar that a module's code reads, by module and attribute.
    """

    def __init__(
        self,
        owner: Any,
        method: str,
        has_gradients: bool,
        accepts_user_code: bool,
        live_attributes: Mapping[nn.Module, Collection[str]],
    ) -> None:
        self._has_gradients = has_gradients
        self._hook_names = MODULE_HOOK_TABLES if has_gradients else FORWARD_HOOK_TABLES
        self._accepts_user_code, self._live_attributes = accepts_user_code, live_attributes
        # Only their own methods can reach an algorithm or a policy, but any code can receive a layer.
        self._algorithm_names, self._policy_names, self._names = {method}, {method}, {method, *_IMPLICIT_NAMES}
        self._namespaces: dict[type, Mapping[str, Any]] = {}
        self.eager_reason: str | None = None
        name_count = 0
        try:
            while name_count != (name_count := len(self._algorithm_names) + len(self._policy_names) + len(self._names)):
                self._search_owner(owner)
        except _UntraceableError as error:
            self.eager_reason = str(error)
        self.check_guards = self._guards.compile_check()

    def _search_owner(self, owner: Any) -> None:
        self._guards, self.has_user_layers = Guards(), False
        self._visited: set[int] = set()
        self.tensors: list[th.Tensor] = []
        self.scalars: dict[tuple[nn.Module, str], Any] = {}
        for name in self._hook_names:
            self._visit_hooks("global hook", GLOBAL_MODULE_HOOKS[name])
        self._visit_value(owner)
        devices = {tensor.device for tensor in self.tensors} or {th.device("cpu")}
        self.device = min(devices, key=str)
        if len(devices) > 1 or self.device.type not in ("cpu", "cuda"):
            raise _UntraceableError(f"the tensors are on {sorted(map(str, devices))}")
        is_autocast = th.is_autocast_enabled(self.device.type)
        self._guards.add_condition("autocast", "{0}({1}) is {2}", th.is_autocast_enabled, self.device.type, is_autocast)
        if is_autocast:
            raise _UntraceableError("autocast is enabled")

    def _get_namespace(self, cls: type) -> Mapping[str, Any]:
        """``vars(cls)`` is a new proxy each time, and equal conditions are found by their values' identity."""
        return self._guards.watch_mapping(self._namespaces.setdefault(cls, vars(cls)))

    def _report_user_code(self, description: str, is_in_layer: bool = True) -> None:
        if not self._accepts_user_code:
            raise _UntraceableError(description)
        self.has_user_layers |= is_in_layer

    def _visit_hooks(self, kind: str, table: dict) -> None:
        self._guard_length(kind, self._guards.watch_mapping(table))
        if table:
            self._report_user_code(f"a {kind} is registered")

    def _visit_value(self, value: Any) -> None:
        if id(value) in self._visited or isinstance(value, type | ModuleType):
            return
        self._visited.add(id(value))
        if isinstance(value, th.Tensor):
            self._visit_tensor(value)
        elif isinstance(value, th.optim.Optimizer):
            self._visit_optimizer(value)
        elif isinstance(value, BaseAlgorithm | BasePolicy):
            names = self._policy_names if isinstance(value, BasePolicy) else self._algorithm_names
            self._visit_attributes(value, names, is_owner=True)
        elif isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, list | dict):
            self._visit_container("container", value)
        elif isinstance(value, tuple):
            for item in value:
                self._visit_value(item)
        else:
            for name in self._names.intersection(getattr(value, "__dict__", ())):
                self._visit_item("attribute", vars(value), name)

    def _guard_length(self, kind: str, container: Any) -> None:
        self._guards.add_condition(kind, "len({0}) == {1}", container, len(container))

    def _guard_item(self, kind: str, container: Any, key: Any) -> None:
        value = container[key]
        is_plain = isinstance(value, _PLAIN_TYPES) and not isinstance(value, bool)  # an equal one may be another object
        self._guards.add_condition(kind, "{0}[{1}] == {2}" if is_plain else "{0}[{1}] is {2}", container, key, value)

    def _visit_container(self, kind: str, container: Any) -> None:
        self._guard_length(kind, container)
        for key in range(len(container)) if isinstance(container, list) else container:
            self._visit_item(kind, container, key)

    def _visit_item(self, kind: str, container: Any, key: Any) -> None:
        self._guard_item(kind, container, key)
        value = container[key]
        if callable(value) and not isinstance(value, nn.Module | type):
            self._report_user_code(f"an attribute is the function {value!r}")
            if inspect.isfunction(function := getattr(value, "__func__", value)):
                self._visit_function(function, is_on_owner=True)
        else:
            self._visit_value(value)

    def _visit_tensor(self, tensor: th.Tensor) -> None:
        self.tensors.append(tensor)
        is_plain = type(tensor) in (th.Tensor, nn.Parameter) and tensor.layout == th.strided
        if not is_plain or tensor.dtype not in _DTYPES:
            self._guards.add_condition("tensor memory", "{0}.dtype is {1}", tensor, tensor.dtype)
            raise _UntraceableError(f"a {type(tensor).__name__} has dtype={tensor.dtype} and layout={tensor.layout}")
        # The alias keeps the memory from being reused. A slice, or a square transpose, can have the same address.
        is_square = tensor.ndim > 1 and len(set(tensor.shape)) < tensor.ndim
        condition = "{0}.data_ptr() == {1} and {0}.nbytes == {2}" + " and {0}.stride() == {3}" * is_square
        values = tensor.data_ptr(), tensor.nbytes, tensor.stride(), tensor.detach()
        self._guards.add_condition("tensor memory", condition, tensor, *values)
        if self._has_gradients:
            self._guards.add_condition("requires_grad", "{0}.requires_grad is {1}", tensor, tensor.requires_grad)
        if self._has_gradients and tensor.requires_grad:
            has_hooks = bool(get_tensor_hooks(tensor, GRADIENT_HOOKS))
            self._guards.add_condition("tensor hook", f"{'' if has_hooks else 'not '}{{0}}.{GRADIENT_HOOKS}", tensor)
            if has_hooks:
                self._report_user_code("a tensor hook is registered")

    def _visit_optimizer(self, optimizer: th.optim.Optimizer) -> None:
        """The step runs eagerly. Only the set of parameters that get a gradient is fixed."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        condition = "[id(x) for group in {0}.param_groups for x in group['params']] == {1}"
        self._guards.add_condition("optimizer", condition, optimizer, list(map(id, parameters)), parameters)
        for parameter in parameters:
            self._visit_value(parameter)

    def _visit_module(self, module: nn.Module) -> None:
        attributes = self._guards.watch_mapping(vars(module))
        for name in (*MODULE_HOOK_TABLES, *_TABLES):
            self._guard_item("table", attributes, name)
        for name in self._hook_names:
            self._visit_hooks("module hook", attributes[name])
        self._visit_attributes(module, self._names, is_owner=False)
        if isinstance(module, _BATCH_NORM_LAYERS) and module.momentum is None:
            raise _UntraceableError("a batch norm with momentum=None divides by its step count in Python")
        for table, kind in _TABLES.items():
            self._visit_container(kind, self._guards.watch_mapping(attributes[table]))
        submodules = attributes[SUBMODULE_TABLE]
        self._guards.add_condition("submodule", "list({0}) == {1}", submodules, list(submodules))  # their order

    def _visit_attributes(self, instance: Any, names: set[str], is_owner: bool) -> None:
        cls, attributes = type(instance), vars(instance)
        if isinstance(instance, BasePolicy):
            self._guards.watch_mapping(attributes)
        self._guards.add_condition("class", "type({0}) is {1}", instance, cls)
        for name in sorted(names.difference(_TABLES)):
            if name in attributes:
                self._visit_instance_attribute(instance, name)
            elif is_owner and name in attributes.get(SUBMODULE_TABLE, ()):
                self._guard_item("table", attributes, SUBMODULE_TABLE)
                self._visit_item("submodule", self._guards.watch_mapping(attributes[SUBMODULE_TABLE]), name)
            elif any(name in vars(base) for base in cls.__mro__[:-1]):
                self._guards.add_condition("instance method", "{1} not in {0}", attributes, name)
                self._visit_class_attribute(cls, name, is_owner)

    def _visit_instance_attribute(self, instance: Any, name: str) -> None:
        value = vars(instance)[name]
        if isinstance(instance, nn.Module) and isinstance(value, numbers.Real) and not isinstance(value, bool):
            self.scalars[instance, name] = value
            if name in self._live_attributes.get(instance, ()):
                return self._guards.add_condition(
                    "attribute", "isinstance({0}[{1}], {2})", vars(instance), name, numbers.Real
                )
        self._visit_item("attribute", vars(instance), name)

    def _visit_class_attribute(self, cls: type, name: str, is_on_owner: bool) -> None:
        """Visit the definitions of ``name`` in the order in which ``super`` finds them."""
        for base in cls.__mro__[:-1]:
            namespace = self._get_namespace(base)
            if name not in namespace:
                self._guards.add_condition("class method", "{1} not in {0}", namespace, name)
                continue
            member = namespace[name]
            if not hasattr(member, "__get__") and not callable(member):
                return self._visit_item("attribute", namespace, name)
            self._guard_item("class method", namespace, name)
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if not is_traceable_method(function):
                self._report_user_code(f"{base.__name__}.{name} is not declared traceable", not is_on_owner)
            # `nn.Module`'s own methods read only the hooks and tables, which `_visit_module` guards.
            if base is nn.Module or not inspect.isfunction(function):
                return
            self._visit_function(function, is_on_owner)
            if not get_name_reads(function).calls_super:
                return

    def _visit_function(self, function: Any, is_on_owner: bool) -> None:
        reads = get_name_reads(function)
        self._names |= reads.attributes
        if is_on_owner:
            self._algorithm_names |= reads.self_attributes
            self._policy_names |= reads.attributes
        if id(function) in self._visited:
            return
        self._visited.add(id(function))
        for path in reads.global_paths:
            namespace = function.__globals__
            for name in path:
                if name not in namespace:  # a builtin, or an attribute that its module loads on demand
                    break
                value = namespace[name]
                self._guard_item("global", self._guards.watch_mapping(namespace), name)
                if is_user_callable(value):
                    self._report_user_code(f"{name} in {function.__qualname__} is {value!r}")
                elif is_model_function(value):
                    self._visit_function(value, is_on_owner=False)
                if not isinstance(value, ModuleType):
                    break
                namespace = vars(value)
