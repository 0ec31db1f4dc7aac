"""These fail if a new Numba changes the code generation API that `kernels/numba_intrinsics.py` uses."""

import numba
import numpy as np

from sb3_paper_algos.kernels.numba_intrinsics import call_address, increment_counter, prefetch


def test_call_address_ignores_extra_arguments():
    subtract = numba.cfunc("int32(intp, intp)")(lambda left, right: left - right)
    assert numba.njit(lambda address: call_address(address, (7, 2, 0, 0, 0, 0, 0, 9)))(subtract.address) == 5


def test_increment_counter_writes_to_address():
    counter = np.int64([41])
    numba.njit(lambda address: increment_counter(address))(counter.ctypes.data)
    assert counter[0] == 42


def test_prefetch_emits_instruction():
    function = numba.njit(lambda array: prefetch(array, 3))
    function(np.zeros(4))
    assert "llvm.prefetch" in function.inspect_llvm(function.signatures[0])
