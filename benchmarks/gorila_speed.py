"""Gorila on Atari: two bundles against one, and the parameter server's CPU time per update."""

import statistics
import time
from functools import partial

import psutil
from stable_baselines3.common.callbacks import BaseCallback
from timing import compare_rates

from sb3_paper_algos import make
from sb3_paper_algos.distributed.ray_cluster import connect_ray

WARMUP_UPDATES = 40


def get_shard_cpu_seconds():
    shards = [child for child in psutil.Process().children(recursive=True) if "ray::Shard" in "".join(child.cmdline())]
    return sum(sum(shard.cpu_times()[:2]) for shard in shards)


class UpdateRateCallback(BaseCallback):
    """Records the update count, wall time and the shard's CPU time, after warm-up and after the last update."""

    def __init__(self, update_count):
        super().__init__()
        self.samples, self.pending_update_counts = [], [WARMUP_UPDATES, WARMUP_UPDATES + update_count]

    def _on_rollout_start(self):
        if self.pending_update_counts and self.model.server_update_count >= self.pending_update_counts[0]:
            self.model.get_parameters()  # forces a pull from the server
            self.samples.append((self.model.server_update_count, time.perf_counter(), get_shard_cpu_seconds()))
            self.pending_update_counts.pop(0)

    def _on_step(self):
        return bool(self.pending_update_counts)


def measure_update_rate(env_id, bundle_count, server_seconds):
    model = make("gorila", env_id, seed=0, n_workers=bundle_count, n_shards=1, learning_starts=200, ray_address="local")
    callback = UpdateRateCallback(250 * bundle_count)
    model.learn(100_000, callback)
    update_count, seconds, cpu_seconds = (last - first for first, last in zip(*callback.samples, strict=True))
    server_seconds.append(cpu_seconds / update_count)
    return update_count / seconds


def time_bundles(name, options):
    env_id, server_seconds = "PongNoFrameskip-v4", []
    with connect_ray("local", cpus=2):
        one_bundle, two_bundles = (
            partial(measure_update_rate, env_id, bundle_count, server_seconds) for bundle_count in (1, 2)
        )
        compare_rates(name, {"make": two_bundles}, {"one bundle": one_bundle})
    weight_bytes = sum(weight.nbytes for weight in make("gorila", env_id).q_net.parameters())
    milliseconds = statistics.median(server_seconds) * 1e3
    print(f"Per update: {weight_bytes / 1e6:.2f} MB in each direction, {milliseconds:.1f} ms of server CPU time")


CASES = {"Gorila, Pong, updates": time_bundles}
