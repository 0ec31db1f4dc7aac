"""Every private torch API that the package uses. If one that tracing needs is missing, all code runs eagerly."""

import ctypes
import importlib
import pkgutil
import warnings
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import torch as th
from torch import Tensor, nn

MISSING_NAMES: list[str] = []


def _resolve_name(name: str, default: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except ImportError, AttributeError:
        MISSING_NAMES.append(name)
        return default


def _require_attributes(instance: Any, *names: str) -> None:
    MISSING_NAMES.extend(f"{type(instance).__name__}.{name}" for name in names if not hasattr(instance, name))


# Dispatch modes

_TorchDispatchMode: Any = _resolve_name("torch.utils._python_dispatch:TorchDispatchMode", object)
disable_dispatch_modes = _resolve_name("torch.utils._python_dispatch:_disable_current_modes")
get_dispatch_mode = _resolve_name("torch.utils._python_dispatch:_get_current_dispatch_mode", lambda: None)
_require_attributes(th.ops.aten.add.Tensor, "_schema")


class DispatchMode(_TorchDispatchMode):
    """While it is active, torch passes every ATen operation to ``__torch_dispatch__``."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo, which is slow and not needed


def is_mutating_op(op: Any) -> bool:
    """Whether the schema of the ATen operation ``op`` declares that it writes to an argument."""
    return op._schema.is_mutable


# Hook tables and other attributes of modules, tensors and optimizers

FORWARD_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
MODULE_HOOK_TABLES = (*FORWARD_HOOK_TABLES, "_backward_hooks", "_backward_pre_hooks")
TENSOR_HOOK_TABLES = GRADIENT_HOOKS, ACCUMULATION_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
OPTIMIZER_HOOK_TABLES = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
PARAMETER_TABLE, BUFFER_TABLE, SUBMODULE_TABLE = "_parameters", "_buffers", "_modules"
COMPILED_MODULE_NAME = "_orig_mod"  # the child that a `torch.compile` wrapper delegates to
MODULE_CALL_METHODS = ("_call_impl", "_compiled_call_impl")
GLOBAL_MODULE_HOOKS = {name: _resolve_name(f"torch.nn.modules.module:_global{name}") for name in MODULE_HOOK_TABLES}
# The default is not empty, so that a step whose hooks cannot be seen goes through torch's wrapper.
_GLOBAL_PRE_STEP_HOOKS, _GLOBAL_POST_STEP_HOOKS = (
    _resolve_name(f"torch.optim.optimizer:_global_optimizer_{phase}_hooks", True) for phase in ("pre", "post")
)
_require_attributes(nn.Module(), *MODULE_HOOK_TABLES, PARAMETER_TABLE, BUFFER_TABLE, SUBMODULE_TABLE)
_require_attributes(nn.Module(), *MODULE_CALL_METHODS, "_non_persistent_buffers_set")
_require_attributes(th.empty(0), *TENSOR_HOOK_TABLES, "_version")
GLOBAL_HOOK_MODULES = [importlib.import_module(name) for name in ("torch.nn.modules.module", "torch.optim.optimizer")]


def list_global_hook_tables(module: ModuleType) -> list[tuple[str, Any]]:
    """The names and values of the variables in which one of ``GLOBAL_HOOK_MODULES`` keeps its global hooks."""
    return [item for item in vars(module).items() if item[0].startswith("_global_")]


def get_tensor_hooks(tensor: Tensor, table: str) -> Iterable[Callable]:
    """The hooks of ``tensor`` in ``table``, which is one of ``TENSOR_HOOK_TABLES``."""
    return list(hooks.values()) if (hooks := getattr(tensor, table, None)) else ()


def list_non_persistent_buffers(module: nn.Module) -> list[str]:
    """The names of the buffers of ``module`` itself that its state dict omits."""
    return sorted(getattr(module, "_non_persistent_buffers_set", ()))


def is_scheduler_wrapper(method: Any) -> bool:
    """Whether ``method`` is the wrapper with which a learning rate scheduler counts an optimizer's steps."""
    return hasattr(method, "_wrapped_by_lr_sched")


def has_step_hooks(optimizer: th.optim.Optimizer) -> bool:
    """Whether a hook is registered for the step of ``optimizer``, or of all optimizers."""
    pre_hooks, post_hooks = OPTIMIZER_HOOK_TABLES
    return bool(
        getattr(optimizer, pre_hooks, True)
        or getattr(optimizer, post_hooks, True)
        or _GLOBAL_PRE_STEP_HOOKS
        or _GLOBAL_POST_STEP_HOOKS
    )


# Memory

_foreach_copy = _resolve_name("torch:_foreach_copy_")
CAN_SWAP_STORAGE = hasattr(th.UntypedStorage, "_swap_data_ptr_")  # not in torch 2.11


def copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each of ``sources`` into its target, in one kernel launch on a GPU."""
    if _foreach_copy is not None and targets:
        _foreach_copy(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def get_write_count(tensor: Tensor) -> int:
    """The number of in-place operations on ``tensor``. Writes through ``.data`` or NumPy are not counted."""
    return getattr(tensor, "_version", 0)


def make_storage_swapper(storage: Any) -> Callable[[Tensor], None]:
    """A function that exchanges the memory of ``storage`` with that of a tensor. It needs ``CAN_SWAP_STORAGE``."""
    storage.is_swapped = True
    return lambda tensor: storage._swap_data_ptr_(tensor.untyped_storage())


def has_unstable_storage(tensor: Tensor) -> bool:
    """Whether the address of ``tensor`` changes at every replay, because its storage is swapped."""
    return hasattr(tensor.untyped_storage(), "is_swapped")


# Native libraries

clear_cublas_workspaces = _resolve_name("torch._C:_cuda_clearCublasWorkspaces") if th.version.cuda else None
EMPTY_GRAPH_WARNING = "Graph is empty"  # part of the message from `CUDAGraph.capture_end`
# Symbol lookup in torch's extension module also searches the OpenMP runtime that it is linked with.
openmp_library = ctypes.CDLL(th._C.__file__)

if MISSING_NAMES:
    warnings.warn(
        f"torch {th.__version__} lacks {', '.join(MISSING_NAMES)}, so updates run eagerly, which is slower. "
        "Install a version of torch that this package's requirements allow.",
        stacklevel=2,
    )
