"""These fail if a new torch changes a private API in `kernels/torch_internals.py`."""

import subprocess
import sys

import pytest
import torch as th
from torch import nn

from sb3_paper_algos.kernels import openmp, torch_internals


def test_private_names_exist():
    assert torch_internals.MISSING_NAMES == [], f"torch {th.__version__} lacks private names that tracing uses"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux builds export GOMP_parallel")
def test_openmp_runtime_is_found():
    assert openmp._omp_parallel is not None


@pytest.mark.skipif(th.__version__ < "2.12", reason="torch 2.11 cannot swap storages")
def test_storage_swap_updates_existing_views():
    tensor = th.zeros(4)
    view = tensor[2:]
    assert torch_internals.CAN_SWAP_STORAGE
    torch_internals.make_storage_swapper(tensor.untyped_storage())(th.arange(4.0))
    assert view.tolist() == [2, 3]


def test_swapped_storage_is_unstable_in_views():
    tensor = th.zeros(4)
    assert not torch_internals.has_unstable_storage(tensor)
    torch_internals.make_storage_swapper(tensor.untyped_storage())
    assert torch_internals.has_unstable_storage(tensor.detach()[1:])


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_module_hooks_are_stored_in_known_tables(kind):
    module, table = nn.ReLU(), f"_{kind.removeprefix('full_')}s"
    with getattr(module, f"register_{kind}")(print), getattr(nn.modules.module, f"register_module_{kind}")(repr):
        assert list(vars(module)[table].values()) == [print]
        assert list(torch_internals.GLOBAL_MODULE_HOOKS[table].values()) == [repr]
    nn.modules.module._global_is_full_backward_hook = None  # removing the hook does not reset this flag


def test_tensor_hooks_are_stored_in_known_tables():
    weight = nn.Parameter(th.zeros(1))
    weight.register_hook(print)
    weight.register_post_accumulate_grad_hook(repr)
    hooks = [torch_internals.get_tensor_hooks(weight, table) for table in torch_internals.TENSOR_HOOK_TABLES]
    assert hooks == [[print], [repr]]


def test_optimizer_hook_is_detected():
    optimizer = th.optim.SGD([nn.Parameter(th.zeros(1))])
    assert not torch_internals.has_step_hooks(optimizer)
    optimizer.register_step_post_hook(print)
    assert torch_internals.has_step_hooks(optimizer)


def test_scheduler_wrapper_is_detected():
    optimizer = th.optim.SGD([nn.Parameter(th.zeros(1))])
    assert not torch_internals.is_scheduler_wrapper(optimizer.step)
    th.optim.lr_scheduler.StepLR(optimizer, 1)
    assert torch_internals.is_scheduler_wrapper(optimizer.step)


def test_training_is_eager_without_private_names():
    script = (
        "import torch, torch.utils._python_dispatch as dispatch;"
        "del dispatch.TorchDispatchMode, dispatch._get_current_dispatch_mode, torch._foreach_copy_;"
        "import sb3_paper_algos as paper;"
        "model = paper.DDPG2016('MlpPolicy', 'Pendulum-v1', device='cpu').learn(70);"
        "assert model._n_updates and model._traced_updates['_update'][1].trace_count == 0"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "so updates run eagerly" in result.stderr
