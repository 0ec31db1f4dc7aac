import copy

import numpy as np
import pytest
import torch as th

from sb3_paper_algos import Adam, RMSProp
from sb3_paper_algos.optim.target_update import make_polyak_update


@pytest.mark.parametrize("dtype", [th.float32, th.float64], ids=["compiled", "on tensors"])
def test_rmsprop_matches_reference_values(dtype):
    weight = th.nn.Parameter(th.zeros(1, dtype=dtype))
    optimizer, trajectory = RMSProp([weight]), []
    for grad in (0.5, -0.2, 0.05):
        weight.grad = th.tensor([grad], dtype=dtype)
        optimizer.step()
        trajectory.append(weight.item())
    assert trajectory == pytest.approx([-8.451542547e-4, -5.202729543e-4, -6.025809728e-4], rel=1e-6)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("grad_layout", [th.channels_last, th.contiguous_format])
@pytest.mark.parametrize("decoupled", [False, True])
def test_adam_matches_torch_across_state_reloads(threads, grad_layout, decoupled):
    th.manual_seed(0)
    weight = th.nn.Parameter(th.randn(75, 75, 10, 10).to(memory_format=th.channels_last))
    expected = th.nn.Parameter(weight.detach().clone())
    settings = {"lr": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": decoupled}
    optimizer, torch_optimizer = Adam([weight], **settings), th.optim.Adam([expected], **settings)
    th.set_num_threads(threads)
    try:
        for _ in range(4):
            expected.grad = th.randn(weight.shape).sign() * (1 + th.rand(weight.shape))
            weight.grad = expected.grad.contiguous(memory_format=grad_layout)
            optimizer.step(), torch_optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    finally:
        th.set_num_threads(1)
    th.testing.assert_close(weight, expected)


def test_decay_flushes_denormals_to_zero():
    weight, target = th.nn.Parameter(th.ones(1)), th.ones(1)
    optimizer, update_target = (
        Adam([weight], 0.01, weight_decay=0.01),
        make_polyak_update([("weight", target)], [("weight", weight)]),
    )
    weight.grad = th.zeros(1)
    for _ in range(3000):
        optimizer.step()
        update_target(0.1)
        values = np.abs([weight.item(), target.item(), *map(float, optimizer.state[weight].values())])
        assert ((values == 0) | (values >= np.finfo(np.float32).tiny)).all()
    assert weight.item() == target.item() == 0
