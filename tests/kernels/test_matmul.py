from unittest import mock

import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st

from sb3_paper_algos.kernels import blas, matmul, openmp
from sb3_paper_algos.kernels.matmul import plan_matmul

SIDES = st.sampled_from([1, 5, 17, 64, 300, 406, 3136])
LAYOUTS = st.sampled_from(["rows", "columns", "slice", "every other"])


def make_matrix(rows, columns, layout):
    if layout == "columns":
        return th.randn(columns, rows).t()
    wide = th.randn(rows, 2 * columns)
    return {"rows": wide[:, :columns].contiguous(), "slice": wide[:, :columns], "every other": wide[:, ::2]}[layout]


@pytest.mark.parametrize("is_blocked", [False, True])
@given(st.tuples(SIDES, SIDES, SIDES).filter(lambda sides: np.prod(sides) < 6e7), LAYOUTS, LAYOUTS, st.integers(1, 2))
def test_matmul_matches_float64_torch(is_blocked, sides, left_layout, right_layout, n_threads):
    rows, inner, columns = sides
    th.manual_seed(0)
    left, right, bias = (
        make_matrix(rows, inner, left_layout),
        make_matrix(inner, columns, right_layout),
        th.randn(columns),
    )
    out = th.full((rows, columns), th.nan)
    with mock.patch.object(matmul, "uses_avx512", return_value=is_blocked):
        steps = plan_matmul(out, left, right, bias)
    left.normal_(), right.normal_()
    th.set_num_threads(n_threads)
    try:
        [step() for step in steps]
    finally:
        th.set_num_threads(1)
    th.testing.assert_close(out.double(), left.double() @ right.double() + bias, atol=2e-5 * inner**0.5, rtol=1e-5)


@pytest.mark.parametrize(("kernels", "is_blocked"), [("Haswell", False), ("Zen", False), ("SkylakeX", True)])
def test_blocked_matmul_requires_avx512(kernels, is_blocked, monkeypatch):
    pools = [{"internal_api": "openmp"}, {"internal_api": "openblas", "architecture": kernels}]
    monkeypatch.setattr(blas, "threadpool_info", lambda: pools)
    monkeypatch.setattr(matmul, "uses_avx512", blas.uses_avx512.__wrapped__)
    *_, last = plan_matmul(th.empty(256, 256), th.ones(256, 256), th.ones(256, 256))
    assert isinstance(last, openmp.ParallelCalls) == is_blocked
