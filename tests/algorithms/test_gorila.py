"""Gorila's equations and safeguards, in one process. tests/distributed/test_ray.py runs it on Ray."""

import io
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_paper_algos import AdaGrad, Adam, Gorila, InputError, make
from sb3_paper_algos.algorithms.gorila import parameter_client
from sb3_paper_algos.algorithms.gorila.shard import Shard, ShardState
from sb3_paper_algos.serialization.archive import read_archive, write_archive
from tests.algorithms import numpy_reference as reference
from tests.algorithms.test_dqn import create_reference_q_network
from tests.small_models import IMAGE_SPACE, RandomEnv, get_weights, is_bitwise_equal, make_small_model


def compute_q_values(params, obs):
    return reference.apply_layers(create_reference_q_network(params, []), obs)


def assert_statistics_equal(first, second):
    assert all(map(th.equal, *(model.policy.optimizer.list_statistics() for model in (first, second)), strict=True))


def test_single_bundle_matches_numpy_reference():
    env = RandomEnv()
    log = reference.log_transitions(env)
    settings = {"learning_starts": 12, "batch_size": 6, "target_interval_updates": 4}
    model = Gorila("MlpPolicy", env, 0.01, n_workers=1, seed=3, **settings)
    online, batches = reference.get_parameter_arrays(model.q_net), reference.spy_on_batches(model)
    target, squares = dict(online), dict.fromkeys(online, 0)
    model.learn(22)

    assert [step for step, _ in batches] == list(range(13, 23))
    for update_count, (_, indices) in enumerate(batches, 1):
        obs, action, reward, next_obs, terminal = reference.gather_logged_batch(log, indices)
        td_target = reward + 0.99 * (1 - terminal) * compute_q_values(target, next_obs)[0].max(1)
        q_values, backward = compute_q_values(online, obs)
        one_hot, directions = np.eye(3)[action.astype(int)], {}
        backward(one_hot * (td_target - (q_values * one_hot).sum(1))[:, None], directions)
        for name, direction in directions.items():
            squares[name] = squares[name] + direction**2
            online[name] = online[name] + 0.01 * direction / (np.sqrt(squares[name]) + 1e-10)
        if update_count % 4 == 0:
            target = dict(online)

    for network, expected in ((model.q_net, online), (model.q_net_target, target)):
        for name, value in reference.get_parameter_arrays(network).items():
            np.testing.assert_allclose(value, expected[name], atol=2e-5, err_msg=name)
    for name, weight in model.q_net.named_parameters():
        square = model.policy.optimizer.state[weight]["square"].cpu()
        np.testing.assert_allclose(square, squares[name], rtol=1e-3, atol=1e-6)


def test_epsilon_decays_with_server_updates():
    model = make_small_model("gorila", train_freq=1, learning_starts=12, exploration_updates=20).learn(22)
    assert model.exploration_rate == pytest.approx(1 - 0.9 * 10 / 20)


class FakeActorHandle:
    """Executes each remote call immediately, and returns its result in place of an object ref."""

    def __init__(self, actor):
        self.actor = actor

    def __getattr__(self, name):
        return SimpleNamespace(remote=getattr(self.actor, name))


def connect_local_shards(model, monkeypatch):
    monkeypatch.setattr(parameter_client, "import_ray", lambda: SimpleNamespace(get=lambda object_refs: object_refs))
    client = model.learner.store = parameter_client.ParameterClient(model)
    shards = [Shard(state, *client.get_shard_settings()) for state in client.create_shard_states()]
    client.connect_shards(list(map(FakeActorHandle, shards)))
    return shards


@pytest.mark.parametrize("optimizer", [AdaGrad, Adam])
def test_sharded_update_is_bitwise_equal_to_optimizer(optimizer, monkeypatch):
    settings = {"n_shards": 3, "policy_kwargs": {"optimizer_class": optimizer}}
    local, sharded = (make_small_model("gorila", RandomEnv(IMAGE_SPACE), "CnnPolicy", **settings) for _ in range(2))
    shards = connect_local_shards(sharded, monkeypatch)
    for model in (local, sharded):
        model.set_random_seed(0)
        model.learn(40)
    sharded.learner.store.load_shard_states([shard.get_state() for shard in shards])
    assert is_bitwise_equal(get_weights(local), get_weights(sharded))
    assert_statistics_equal(local, sharded)


def test_shards_keep_frozen_layer_constant(monkeypatch):
    model = make_small_model("gorila", n_shards=3, policy_kwargs={"optimizer_class": Adam}).learn(40)
    connect_local_shards(model, monkeypatch)
    model.q_net.q_net[2].requires_grad_(False)
    before = get_weights(model)
    after = get_weights(model.learn(20, reset_num_timesteps=False))
    changed = {name for name in before if name.startswith("q_net.") and not th.equal(before[name], after[name])}
    assert changed == {f"q_net.q_net.{layer}.{name}" for layer in (0, 4) for name in ("weight", "bias")}


def test_push_to_shards_calls_optimizer_step_hooks(monkeypatch):
    model, calls = make_small_model("gorila"), []
    connect_local_shards(model, monkeypatch)
    model.policy.optimizer.register_step_post_hook(lambda *_: calls.append(1))
    assert model.learn(40).gradient_count == len(calls) > 0


def test_load_can_change_shard_count():
    model, stream = make_small_model("gorila", n_shards=3).learn(40), io.BytesIO()
    model.save(stream)
    assert_statistics_equal(model, Gorila.load(stream, n_shards=2))


def test_adagrad_matches_torch():
    actual, expected = (th.nn.Parameter(th.linspace(-1, 1, 50)) for _ in range(2))
    optimizers = AdaGrad([actual], 0.1), th.optim.Adagrad([expected], 0.1)
    for gradient in th.randn(5, 50, generator=th.Generator().manual_seed(0)):
        actual.grad = expected.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    th.testing.assert_close(actual, expected)


def test_shard_drops_only_stale_gradients():
    shard = Shard(ShardState(np.zeros((3, 2), np.float32), 10, 0), "adagrad_kernel", max_delay_updates=2)
    applied = []
    for version in (10, 9, 9, 10, 10, 13, 0):  # delays of 0, 2, 3, 2, 3, 0 and 14
        before = shard.rows.copy()
        shard.apply_gradient(np.ones(2, np.float32), version, np.float32([1, 0]))
        applied.append(not np.array_equal(before, shard.rows))
    assert applied == [True, True, False, True, False, True, False]
    assert (shard.update_count, shard.stale_gradient_count, shard.rows[2].tolist()) == (14, 3, [4, 4])


@pytest.fixture(scope="module")
def outlier_run():
    """A model whose 149th gradient is an outlier, with its weights and counts from before that gradient."""
    model = make_small_model("gorila", outlier_stds=2).learn(600)
    model.replay_buffer.rewards[:] = 1e4
    before = SimpleNamespace(weights=get_weights(model), updates=model._n_updates, outliers=model.outlier_count)
    with pytest.warns(UserWarning, match="no update"):
        model.learn(4, reset_num_timesteps=False, log_interval=None)
    return model, before


def test_outlier_gradient_is_not_applied(outlier_run):
    model, before = outlier_run
    assert is_bitwise_equal(before.weights, get_weights(model))
    assert (model._n_updates, model.outlier_count) == (before.updates, before.outliers + 1)


def test_dropped_gradient_rates_are_logged(outlier_run):
    model, before = outlier_run
    model.logger.dump = lambda step: None
    model.dump_logs()
    assert model.logger.name_to_value["train/outlier_rate"] == (149 - before.updates) / 149
    assert model.logger.name_to_value["train/stale_rate"] == 0


@pytest.mark.parametrize(
    ("create_env", "settings", "message"),
    [
        (RandomEnv, {"policy_kwargs": {"optimizer_class": th.optim.SGD}}, "only sb3_paper_algos.AdaGrad"),
        (lambda: make_vec_env(RandomEnv, 2), {"n_workers": 2}, "use n_workers"),
        (lambda: VecNormalize(make_vec_env(RandomEnv)), {"n_workers": 2}, "VecNormalize is unsupported"),
        (RandomEnv, {"n_workers": 100_000}, "lower n_workers.*join a cluster"),
    ],
)
def test_unsupported_configuration_is_rejected_before_ray_starts(create_env, settings, message):
    with pytest.raises(InputError, match=message):
        make_small_model("gorila", create_env(), **settings).learn(10)


def test_save_omits_ray_address(tmp_path):
    make_small_model("gorila", ray_address="127.0.0.1:9").save(tmp_path / "model.zip")
    stored = read_archive(tmp_path / "model.zip")
    assert "ray_address" not in stored.data["settings"] | stored.data["extra_attributes"]


def test_load_ignores_stored_ray_address(tmp_path):
    make_small_model("gorila").save(tmp_path / "model.zip")
    stored = read_archive(tmp_path / "model.zip")
    stored.data["extra_attributes"]["ray_address"] = "127.0.0.1:9"
    write_archive(tmp_path / "model.zip", stored)
    assert Gorila.load(tmp_path / "model.zip").ray_address is None


def test_config_file_cannot_set_ray_address(tmp_path):
    (tmp_path / "config.yml").write_text("default: {ray_address: '127.0.0.1:9'}")
    with pytest.raises(InputError, match="cannot name a Ray cluster"):
        make("gorila", "CartPole-v1", conf=tmp_path / "config.yml")


def test_make_accepts_ray_address():
    assert make("gorila", "CartPole-v1", ray_address="auto").ray_address == "auto"


def test_loaded_model_predicts_without_ray(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    make_small_model("gorila", n_workers=2).save(tmp_path / "model")
    assert Gorila.load(tmp_path / "model").predict(np.zeros(3))[0] in range(3)


@pytest.mark.parametrize("command", ["train --algo gorila --env CartPole-v1", "reproduce classic --ray auto"])
def test_command_without_ray_prints_install_command(command, tmp_path, monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "ray", None)
    exit_code, _, stderr = cli(*command.split(), "-f", tmp_path / "logs")
    assert exit_code == 2 and 'pip install ".[ray]"' in stderr
    assert not (tmp_path / "logs").exists()


def test_shard_module_does_not_import_torch():
    code = "import sys, sb3_paper_algos.algorithms.gorila.shard; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
