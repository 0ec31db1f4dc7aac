"""The scenarios that tests/isolation.py runs in a network namespace."""

import io
import json
import os
import threading
import time
import traceback
from contextlib import contextmanager, redirect_stdout
from unittest import mock

import numpy as np
import psutil
import pytest
import ray
import torch as th
from ray.cluster_utils import Cluster
from stable_baselines3.common.callbacks import ConvertCallback

from sb3_paper_algos import Checkpointer, InputError, WorkerError, tune
from sb3_paper_algos.algorithms.gorila.coordinator import RayCoordinator, WorkerId
from sb3_paper_algos.cli.main import main
from sb3_paper_algos.distributed.ray_cluster import check_shared_directory
from sb3_paper_algos.serialization.checkpoint_store import CheckpointStore
from tests.experiments.test_resume import assert_runs_equal
from tests.small_models import RandomEnv, get_weights, is_bitwise_equal, make_small_model

SEPARATE_LEARNER = {"n_actors": 1, "n_learners": 1, "replay": "global"}
_results = {}


@contextmanager
def record_check(name, directory):
    """Write the block's traceback, or None, to results.json for test_ray.py, and continue with the next check."""
    try:
        yield
        _results[name] = None
    except Exception, pytest.fail.Exception:
        _results[name] = traceback.format_exc()
    (directory / "results.json").write_text(json.dumps(_results))


def call_at_step(step, function):
    return ConvertCallback(lambda locals_, _: locals_["self"].num_timesteps != step or function() or True)


def run_private_ray(directory):
    addresses = []

    def record_listening_addresses():
        addresses.extend(socket.laddr.ip for socket in psutil.net_connections() if socket.status == "LISTEN")

    def create_model():
        return make_small_model("gorila", n_workers=2, n_shards=1, learning_starts=100, max_delay_updates=0)

    first = create_model().learn(1200, [Checkpointer(directory / "run"), call_at_step(600, record_listening_addresses)])
    with record_check("listens_only_on_loopback", directory):
        assert len(addresses) > 5 and set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, addresses
    with record_check("counts_every_gradient", directory):
        assert first.server_update_count + first.stale_gradient_count + first.outlier_count == first.gradient_count
        assert first.gradient_count > 200
    with record_check("shuts_down_after_learn", directory):
        assert not ray.is_initialized() and os.environ["HOME"] == str(directory / "home")
        assert not psutil.wait_procs(psutil.Process().children(recursive=True), timeout=120)[1]
    with record_check("restores_replay_buffers", directory):
        second = create_model().learn(1280, Checkpointer(directory / "run"))
        assert second._num_timesteps_at_start == first.num_timesteps
        assert second.gradient_count >= first.gradient_count + 18  # no second warm-up
        sizes = [CheckpointStore(path).read_latest()["position"] for path in (directory / "run").glob("replay-*")]
        assert len(sizes) == 2 and sum(sizes) == second.num_timesteps


def gorila_on_a_gpu(directory):
    on_cpu, on_gpu = (
        make_small_model("gorila", device="cpu", ray_address="local", worker_gpus=gpus).learn(60) for gpus in (0, 1)
    )
    th.testing.assert_close(get_weights(on_gpu), get_weights(on_cpu), atol=1e-4, rtol=1e-3)
    assert not is_bitwise_equal(get_weights(on_gpu), get_weights(on_cpu))  # a GPU rounds differently
    model = make_small_model("gorila", n_actors=1, n_learners=1, learning_starts=0, n_shards=1, worker_gpus=0.5)
    assert model.learn(200).server_update_count + model.outlier_count == 200 // 4


@contextmanager
def start_cluster(directory, *cpu_counts):
    (directory / "home" / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9"
    health_checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    head = {"num_cpus": 0, "include_dashboard": False, "_system_config": health_checks}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        yield cluster, [cluster.add_node(num_cpus=count) for count in cpu_counts]
    finally:
        ray.shutdown()
        cluster.shutdown()


def run_gorila_on_cluster(directory):
    class FailingEnv(RandomEnv):
        def step(self, action):
            raise ZeroDivisionError("in the env")

    with start_cluster(directory, 2, 2) as (cluster, nodes):
        ray.init(cluster.address)
        # Pull only at the end: the parent's target network depends on the update counts at which it pulls.
        without_periodic_pulls = mock.patch.object(RayCoordinator, "sync_interval_seconds", float("inf"))
        with record_check("is_independent_of_shard_count", directory), without_periodic_pulls:
            models = [make_small_model("gorila", n_shards=n, ray_address=cluster.address).learn(60) for n in (1, 3)]
            assert is_bitwise_equal(*map(get_weights, models))
            assert models[0]._n_updates == 13
        message = r"too small: Gorila needs 5 x \(1 CPU\), and its nodes can schedule 4"
        with record_check("rejects_small_cluster", directory), pytest.raises(InputError, match=message):
            make_small_model("gorila", n_workers=5).learn(100)
        message = r"(?s)bundle 0 failed.*ZeroDivisionError: in the env"
        with record_check("reports_worker_exception", directory), pytest.raises(WorkerError, match=message):
            make_small_model("gorila", FailingEnv, ray_address="auto").learn(100)
        with record_check("keeps_train_freq_with_separate_learner", directory):
            model = make_small_model("gorila", **SEPARATE_LEARNER, learning_starts=0, n_shards=1).learn(600)
            assert model.server_update_count + model.outlier_count == model.gradient_count == 600 // 4
        with record_check("survives_node_failure", directory):
            check_gorila_survives_node_failure(cluster, nodes)


def check_gorila_survives_node_failure(cluster, nodes):
    model, shard_states = make_small_model("gorila", **SEPARATE_LEARNER, n_shards=3), []

    def remove_node():
        coordinator = model.supervisor.group
        shard_states.append(coordinator.read_shards()[0])
        ray.kill(shard := coordinator._actor_handles[WorkerId("shard", 0)])
        with pytest.raises(ray.exceptions.RayActorError):
            while True:  # `ray.kill` is asynchronous
                ray.get(shard.get_state.remote())
        actors = ray._private.state.actors().values()
        used_node_ids = {actor["Address"]["NodeID"] for actor in actors if actor["State"] == "ALIVE"}
        cluster.remove_node(next(node for node in nodes if node.node_id in used_node_ids), allow_graceful=False)
        shard_states.append(coordinator.read_shards()[0])

    # At step 1,200, 300 gradients are due. At any speed, the learner is at most four requests of 32 behind.
    with pytest.warns(UserWarning, match="lost") as records:
        model.learn(2400, call_at_step(1200, remove_node))
    assert any("actor" in str(record.message) or "learner" in str(record.message) for record in records)
    before, after = shard_states
    assert before.update_count > 100, before.update_count
    assert before.update_count == after.update_count and np.array_equal(before.rows, after.rows)
    assert model.num_timesteps >= 2400 and before.update_count + 100 < model.server_update_count <= 2400 // 4
    assert all(th.isfinite(weight).all() for weight in model.policy.parameters())


def list_runs_by_seed(directory):
    paths = sorted(directory.glob("*/*/run.json"), key=lambda path: json.loads(path.read_text())["seed"])
    return [path.parent for path in paths]


def run_jobs_on_cluster(directory):
    suite = directory / "suite.yml"
    suite.write_text("{seeds: 2, envs: [CartPole-v1], entries: [{algo: dqn2015, params: {n_timesteps: 20000}}]}")
    command = ["reproduce", str(suite), "--checkpoint-freq", "2000", "--eval-episodes", "2", "--num-threads", "1", "-f"]
    main([*command, str(directory / "local")])

    def remove_node_after_checkpoints():
        while len({path.parent for path in directory.glob("ray/*/*/checkpoints/checkpoint-*.json")}) < 2:
            time.sleep(0.05)
        cluster.remove_node(nodes[0], allow_graceful=False)

    with start_cluster(directory, 1, 1) as (cluster, nodes):
        with record_check("suite_resumes_after_node_failure", directory):
            thread = threading.Thread(target=remove_node_after_checkpoints, daemon=True)
            thread.start()
            with redirect_stdout(io.StringIO()) as stdout:
                main([*command, str(directory / "ray"), "--ray", cluster.address])
            thread.join()
            assert "from its checkpoint" in stdout.getvalue()
            for runs in zip(list_runs_by_seed(directory / "local"), list_runs_by_seed(directory / "ray"), strict=True):
                assert_runs_equal(*runs)

        ray.init(cluster.address)
        with (
            record_check("unshared_directory_is_rejected", directory),
            pytest.raises(InputError, match=r"every node must .* share"),
            mock.patch("pathlib.Path.touch"),  # the nodes do not see the file that this process creates
        ):
            check_shared_directory(directory)
        with record_check("oversized_job_is_rejected", directory):
            with pytest.raises(SystemExit):
                main([*command, str(directory / "oversized"), "--ray", "auto", "--num-threads", "8"])
            assert not list(directory.glob("oversized/*/*"))
        with record_check("study_matches_local", directory):
            check_study_matches_local(directory)


def check_study_matches_local(directory):
    settings = {"n_timesteps": 1500, "seed": 1, "recheck_trials": 1, "recheck_seeds": 2, "eval_episodes": 2}
    local = tune("dqn2015", "CartPole-v1", 3, log_folder=directory / "local-study", **settings)
    th.set_num_threads(2)
    remote = tune("dqn2015", "CartPole-v1", 3, log_folder=directory / "ray-study", ray_address="auto", **settings)
    assert th.get_num_threads() == 2
    curves = [[(trial.value, trial.intermediate_values) for trial in run.study.trials] for run in (local, remote)]
    assert curves[0] == curves[1] and local.recheck == remote.recheck
