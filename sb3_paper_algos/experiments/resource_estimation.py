"""Estimating a run's time and memory from a short benchmark on this machine."""

import time
import warnings
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import ConvertCallback

from sb3_paper_algos.capabilities import get_capabilities, get_replay_buffer
from sb3_paper_algos.distributed.worker_model import WorkerTopology
from sb3_paper_algos.envs.vec_env import get_stack_size
from sb3_paper_algos.observations import get_obs_leaves
from sb3_paper_algos.presets import registry
from sb3_paper_algos.presets.factory import build_model
from sb3_paper_algos.presets.run_config import RunConfig
from sb3_paper_algos.replay.buffer import Replay
from sb3_paper_algos.settings import get_init_parameters
from sb3_paper_algos.system_resources import PROCESS_BYTES

TABLE_ENTRY_BYTES = 700
BENCHMARK_SECONDS = 0.4


class ResourceEstimate(NamedTuple):
    """The estimated resources of one run.

    :param state_bytes: Size of the replay buffer or episodic memory, in RAM and in a checkpoint.
    :param process_count: Processes that each occupy a core.
    :param is_distributed: Whether those processes are Ray actors, which request their own resources.
    """

    seconds: float
    state_bytes: int
    process_count: int = 1
    is_distributed: bool = False

    @property
    def memory_bytes(self) -> int:
        return PROCESS_BYTES * self.process_count + self.state_bytes

    def get_ray_resources(self, thread_count: int, run_config: RunConfig) -> dict[str, float]:
        """Return the resources that the run's Ray task requests."""
        if self.is_distributed:
            return {"memory": PROCESS_BYTES}
        uses_gpu = str(run_config.config.get("device")).startswith("cuda")
        return {
            "CPU": self.process_count if self.process_count > 1 else thread_count,
            "GPU": int(uses_gpu),
            "memory": self.memory_bytes,
        }


def _estimate_state_bytes(model: Any, total_steps: int, buffer_size: int) -> int:
    replay = get_replay_buffer(model)
    if isinstance(replay, Replay):
        return replay.estimate_bytes(1, get_stack_size(model.env)) * min(total_steps, buffer_size)
    if replay is not None:  # an SB3 buffer, allocated with the benchmark's small capacity
        leaves = [leaf for value in vars(replay).values() for leaf in get_obs_leaves(value)]
        row_bytes = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray)) / replay.buffer_size
        return int(row_bytes * min(total_steps, buffer_size) / model.n_envs)
    return TABLE_ENTRY_BYTES * get_capabilities(model).count_table_entries(total_steps)


def estimate_resources(run_config: RunConfig, core_count: int) -> ResourceEstimate:
    """Estimate a run with one torch thread per process, excluding its evaluations."""
    parameters = get_init_parameters(registry.get_algorithm_class(run_config.algo))
    settings = {name: run_config.config.get(name, parameter.default) for name, parameter in parameters.items()}
    overrides: dict[str, Any] = {"buffer_size": 1000, "learning_starts": 64, "vae_steps": 100, "vae_updates": 1}
    overrides |= {"n_workers": 1, "n_actors": 1, "n_learners": 1, "replay": "local"}
    model = build_model(
        run_config.with_overrides({name: value for name, value in overrides.items() if name in parameters}), seed=0
    )
    with closing(model.env), warnings.catch_warnings(action="ignore"), ExitStack() as cleanup:
        cleanup.callback(th.set_num_threads, th.get_num_threads())
        th.set_num_threads(1)
        start_time = time.perf_counter()
        model.learn(128)
        # The single VAE update dominates the time of that call.
        pretraining_seconds = (
            (time.perf_counter() - start_time) * settings["vae_updates"] if settings.get("embedding") == "vae" else 0
        )
        start_time, start_step = time.perf_counter(), model.num_timesteps
        update_count, deadline = model._n_updates, start_time + BENCHMARK_SECONDS
        stop_at_deadline = ConvertCallback(
            lambda *_: time.perf_counter() < deadline or model._n_updates == update_count
        )
        model.learn(20_000, stop_at_deadline, reset_num_timesteps=False)
        step_seconds = (time.perf_counter() - start_time) / (model.num_timesteps - start_step)
        total_steps = run_config.config["n_timesteps"]
        topology = WorkerTopology.from_settings(settings)
        process_count = topology.process_count
        seconds = pretraining_seconds + step_seconds * total_steps / min(process_count, core_count)
        state_bytes = _estimate_state_bytes(model, total_steps, topology.actor_count * settings.get("buffer_size", 0))
        return ResourceEstimate(
            seconds, state_bytes, process_count, is_distributed="ray_address" in parameters and process_count > 1
        )
