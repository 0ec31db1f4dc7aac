import pytest

from sb3_paper_algos.kernels import openmp


@pytest.mark.parametrize("parallel_seconds", [0.0006, 0.0013, 0.05])
def test_autotuner_converges_to_faster_threading_mode(parallel_seconds, monkeypatch):
    now, autotuner = [0.0], openmp.ThreadingAutotuner()
    monkeypatch.setattr(openmp, "perf_counter", lambda: now[0])
    for seconds in (0.0012, 0.0005, parallel_seconds):
        start_time = now[0]
        for _ in range(20_000):
            with autotuner:
                now[0] += seconds if openmp.ParallelCalls.is_enabled else 0.001
        assert now[0] - start_time < 1.04 * 20_000 * min(seconds, 0.001) and openmp.ParallelCalls.is_enabled
