import contextlib
import io

import faiss
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_paper_algos import MFEC, InputError, evaluate, make, make_env
from sb3_paper_algos.algorithms.mfec.embeddings import RandomProjection
from sb3_paper_algos.algorithms.mfec.episodic_memory import EpisodicMemory
from sb3_paper_algos.algorithms.mfec.index import EF_SEARCH, HNSW_M, KeyIndex, NeighborQuery
from sb3_paper_algos.algorithms.mfec.vae import VAE
from sb3_paper_algos.equations.vae import vae_loss
from tests.algorithms.numpy_reference import log_transitions
from tests.small_models import RandomEnv, get_weights, is_bitwise_equal, make_small_model

FRAME_SPACE = spaces.Box(0, 255, (1, 84, 84), np.uint8)


class ReferenceTable:
    """A dict-based reference for equations 1 and 2 of the paper."""

    def __init__(self, k, capacity, eviction):
        self.k, self.capacity, self.eviction = k, capacity, eviction
        self.values, self.last_use, self.time = {}, {}, 0

    def estimate_value(self, key):
        if key not in self.values and len(self.values) < self.k:
            return np.inf
        neighbors = (
            [key]
            if key in self.values
            else sorted(self.values, key=lambda other: np.linalg.norm(np.subtract(other, key)))[: self.k]
        )
        self.time += 1
        if self.eviction == "used":
            self.last_use.update(dict.fromkeys(neighbors, self.time))
        return sum(self.values[other] for other in neighbors) / len(neighbors)

    def write_entries(self, key, value):
        if key not in self.values and len(self.values) == self.capacity:
            del self.values[min(self.values, key=self.last_use.get)]
        self.time += 1
        self.values[key], self.last_use[key] = max(value, self.values.get(key, -np.inf)), self.time


def get_table_contents(table):
    return {tuple(table.index.keys[row].tolist()): table.values[row] for row in table.row_by_digest.values()}


class RevisitingEnv(RandomEnv):
    """Samples its observations from a fixed set, so that states recur."""

    def __init__(self, observations, length):
        super().__init__(length=length)
        self.observations = observations

    def reset(self, **kwargs):
        super().reset(**kwargs)
        return self.np_random.choice(self.observations), {}

    def step(self, action):
        return self.np_random.choice(self.observations), *super().step(action)[1:]


@given(
    st.integers(0, 10**6),
    st.sampled_from(["used", "updated"]),
    st.integers(1, 4),
    st.integers(4, 12),
    st.integers(1, 20),
)
def test_agent_matches_reference_under_eviction(seed, eviction, k, capacity, length):
    env = RevisitingEnv(np.random.default_rng(seed).uniform(-1, 1, (5 * capacity, 3)).astype(np.float32), length)
    log, estimates = log_transitions(env), []
    model = MFEC(
        "MlpPolicy",
        env,
        k,
        0.9,
        0.0,
        entries_per_action=capacity,
        eviction=eviction,
        exact_search_entries=None,
        seed=seed,
    )
    estimate_values = model.policy.estimate_values
    model.policy.estimate_values = lambda *args, **kwargs: (
        estimates.append(estimate_values(*args, **kwargs)) or estimates[-1]
    )
    model.learn(length * (70 * capacity // length))

    tables = [ReferenceTable(k, capacity, eviction) for _ in range(3)]
    for first_step in range(0, len(log), length):
        episode = [
            (tuple(obs.tolist()), action, float(np.float32(reward)))
            for obs, action, reward, *_ in log[first_step : first_step + length]
        ]
        for step, (key, action, _) in enumerate(episode):
            values = [table.estimate_value(key) for table in tables]
            np.testing.assert_allclose(estimates[first_step + step], values, rtol=1e-12, atol=1e-12)
            assert values[action] == pytest.approx(max(values))
        discounted_return = 0.0
        for key, action, reward in reversed(episode):
            discounted_return = reward + 0.9 * discounted_return
            tables[action].write_entries(key, discounted_return)
    assert [get_table_contents(table) for table in model.policy.tables.tables] == [table.values for table in tables]
    assert sum(table.eviction_count for table in model.policy.tables.tables) >= 10 * capacity


def query_table(table, key, digest=-1, training=False):
    query = NeighborQuery(len(key), table.k)
    query.key[:] = key
    return table.estimate_value(digest, query, training), query.rows


@pytest.mark.parametrize(("underfull", "expected"), [(np.inf, [np.inf] * 3 + [3.0]), (None, [0.0, 1.0, 2.0, 3.0])])
def test_underfull_table_estimate_follows_setting(underfull, expected):
    table, estimates = EpisodicMemory(2, 3, 10, None, True, underfull), []
    for digest in range(4):
        estimates.append(query_table(table, [0.5, 0.5])[0])
        table.write_entries([(digest, np.float32([digest, 0]), 2.0 * digest + 1)])
    assert estimates == expected and query_table(table, [9, 9], digest=0)[0] == 1.0


@pytest.fixture(scope="module")
def qbert_keys():
    env = make_env("mfec", "ALE/Qbert-v5", seed=0)
    projection, rng, keys = RandomProjection(FRAME_SPACE, 64), np.random.default_rng(0), {}
    env.reset()
    while len(keys) < 7000:
        obs = env.step(rng.integers(6, size=1))[0][0]
        keys[obs.tobytes()] = projection.compute_key(obs)
    return np.array(list(keys.values()))


@pytest.mark.parametrize("capacity", [10_000, 2500])
def test_approximate_search_recalls_95_percent_of_live_neighbors(qbert_keys, capacity):
    stored, queries, table = qbert_keys[:6600], qbert_keys[6600:], EpisodicMemory(64, 11, capacity, 256, True, np.inf)
    for first_row in range(0, len(stored), 100):
        table.write_entries([(row, stored[row], 0.0) for row in range(first_row, first_row + 100)])
    assert not table.index.is_exact and (table.length > len(table)) == (capacity < 6600)
    live_rows, recalls = np.array(list(table.row_by_digest.values())), []
    for key in queries:
        rows = query_table(table, key)[1]
        assert np.isin(rows, live_rows).all()
        recalls.append(
            np.isin(rows, live_rows[np.linalg.norm(table.index.keys[live_rows] - key, axis=1).argsort()[:11]]).mean()
        )
    assert np.mean(recalls) >= 0.95


@pytest.mark.parametrize("size", [64, 5])
def test_graph_search_matches_faiss(size):
    keys = np.random.default_rng(0).normal(size=(3200, size)).astype("f")
    index = KeyIndex(size, 11, 1)
    query = NeighborQuery(size, 11)
    index.add_keys(keys[:3000], None)
    distances, rows = index._index.search(keys[3000:], 11, params=faiss.SearchParametersHNSW(efSearch=EF_SEARCH))
    for key, expected_distances, expected_rows in zip(keys[3000:], distances, rows, strict=True):
        query.key[:] = key
        index.search_neighbors(query)
        assert query.rows.tolist() == expected_rows.tolist() and query.distances == pytest.approx(
            expected_distances, rel=1e-5
        )


def test_full_table_has_constant_amortized_insert_cost(monkeypatch):
    table, rng, added_counts = EpisodicMemory(4, 3, 400, 64, True, np.inf), np.random.default_rng(0), []
    add_keys = type(table.index).add_keys
    monkeypatch.setattr(
        type(table.index),
        "add_keys",
        lambda index, keys, alive: added_counts.append(len(keys)) or add_keys(index, keys, alive),
    )
    for digest in range(0, 8000, 10):
        table.write_entries([(digest + i, rng.random(4, np.float32), 0.0) for i in range(10)])
        assert table.length <= 1.25 * 400
    assert sum(added_counts) < 6 * 8000 and sorted(table.row_by_digest) == list(range(7600, 8000))


@pytest.fixture(scope="module")
def trained_model():
    """Its tables use the HNSW graph and have evicted entries. Tests must not modify it."""
    return make_small_model("mfec", exact_search_entries=20, entries_per_action=150, k=5).learn(700)


@pytest.fixture
def loaded_model(trained_model, tmp_path):
    trained_model.save(tmp_path / "model")
    return MFEC.load(tmp_path / "model")


def test_loaded_model_preserves_action_values(trained_model, loaded_model):
    obs = np.random.default_rng(0).uniform(-1, 1, (100, 3)).astype(np.float32)
    np.testing.assert_array_equal(loaded_model.policy.action_values(obs), trained_model.policy.action_values(obs))


def test_loaded_model_grows_identically(tmp_path):
    model = make_small_model("mfec", exact_search_entries=20, entries_per_action=150, k=5).learn(700)
    model.save(tmp_path / "model")
    loaded, keys = MFEC.load(tmp_path / "model"), np.random.default_rng(0).uniform(-1, 1, (10, 3)).astype(np.float32)
    for policy in (model.policy, loaded.policy):
        policy.tables[0].write_entries([(digest, key, 1.0) for digest, key in enumerate(keys)])
    assert is_bitwise_equal(get_weights(model), get_weights(loaded))


def test_state_dict_contains_only_tensors(trained_model):
    assert all(isinstance(value, th.Tensor) for value in trained_model.policy.state_dict().values())


def replace_element(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def link_entry_row_to_level_0_row(state):
    first_link = ((state["levels"][: state["entry"][0]] + 1) * HNSW_M).sum()
    return replace_element(state["neighbors"], first_link + 2 * HNSW_M, state["levels"].argmin())


@pytest.mark.parametrize(
    ("name", "corrupt_array", "message"),
    [
        ("keys", lambda state: state["keys"][:, 1:], "expected key_size=3"),
        ("values", lambda state: state["values"][1:], "expected row_count"),
        ("levels", lambda state: state["levels"][1:], "'levels' is int32"),
        ("levels", lambda state: replace_element(state["levels"], 0, 0), "'levels' has values"),
        ("levels", lambda state: replace_element(state["levels"], 0, 99), "'levels' has values"),
        ("neighbors", lambda state: state["neighbors"][1:], "'neighbors' is int32"),
        ("neighbors", lambda state: state["neighbors"].astype(np.int64), "'neighbors' is int64"),
        ("neighbors", lambda state: replace_element(state["neighbors"], 0, -2), "'neighbors' has values"),
        ("neighbors", lambda state: replace_element(state["neighbors"], 0, len(state["keys"])), "'neighbors' has"),
        ("neighbors", link_entry_row_to_level_0_row, "link on level=1"),
        ("entry", lambda state: replace_element(state["entry"], 0, -1), "'entry' has values"),
        ("entry", lambda state: replace_element(state["entry"], 0, len(state["keys"])), "entry_row"),
        ("entry", lambda state: replace_element(state["entry"], 1, 9), "max_level=9"),
    ],
)
def test_corrupt_table_state_is_rejected(trained_model, name, corrupt_array, message):
    state, table = trained_model.policy.tables[0].get_state(), EpisodicMemory(3, 5, 150, 20, True, np.inf)
    with pytest.raises(RuntimeError, match=message):
        table.set_state(state | {name: corrupt_array(state)})
    assert table.length == len(table.index.keys) == 0


@pytest.mark.parametrize("corrupt_rows", [lambda rows: rows[:, 1:], lambda rows: rows + 999, lambda rows: rows - 999])
def test_corrupt_neighbor_cache_is_rejected(trained_model, corrupt_rows):
    cache = trained_model.policy.tables[0].neighbor_cache
    state = cache.capture_state()
    cache.validate_state(state)
    with pytest.raises(InputError, match="corrupt neighbor cache: 'rows'"):
        cache.validate_state(state | {"rows": corrupt_rows(state["rows"])})


def test_faiss_private_api_is_unchanged():
    advice = f"FAISS {faiss.__version__} changed the private API that mfec/index.py uses: "
    keys, index = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32), faiss.IndexHNSWFlat(4, HNSW_M)
    index.add(keys)
    graph, storage = index.hnsw, faiss.downcast_index(index.storage)
    dtypes = {"levels": np.int32, "neighbors": np.int32, "offsets": np.uint64, "cum_nneighbor_per_level": np.int32}
    for owner, names in (
        (faiss, ["swig_ptr", "rev_swig_ptr", "vector_to_array", "copy_array_to_vector", "RandomGenerator"]),
        (graph, [*dtypes, "entry_point", "max_level", "rng"]),
        (storage, ["get_xb", "search_c"]),
    ):
        assert not set(names) - set(dir(owner)), advice + "an attribute is missing"
    arrays = {name: faiss.vector_to_array(getattr(graph, name)) for name in dtypes}
    assert {name: array.dtype for name, array in arrays.items()} == dtypes, advice + "the dtypes of the HNSW arrays"
    levels, links, offsets, level_offsets = arrays.values()
    assert level_offsets[:3].tolist() == [0, 2 * HNSW_M, 3 * HNSW_M], advice + "the link count per level"
    assert offsets.tolist() == [0, *level_offsets[levels].cumsum()], advice + "the layout of the links"
    assert len(links) == offsets[-1] and links.min() == -1, advice + "the padding of the links"
    assert levels[graph.entry_point] == graph.max_level + 1, advice + "the numbering of the levels"
    assert np.array_equal(faiss.rev_swig_ptr(storage.get_xb(), keys.size), keys.ravel()), advice + "the key storage"
    query = NeighborQuery(4, 1)
    query.key[:] = keys[7]
    storage.search_c(1, query.key_pointer, 1, *query.result_pointers, faiss.SearchParameters())
    assert query.rows.tolist() == [7], advice + "the arguments of search_c"


@pytest.fixture
def image_policy():
    return make_small_model("mfec", RandomEnv(FRAME_SPACE), "CnnPolicy").policy


@pytest.fixture
def frames():
    return np.random.default_rng(0).integers(256, size=(16, *FRAME_SPACE.shape), dtype=np.uint8)


def test_exact_match_depends_only_on_content(image_policy, frames):
    image_policy.tables[1].write_entries([(*image_policy.encode_observation(frames[5:6], 0), 7.0)])
    assert image_policy.action_values(frames)[5, 1] == 7.0
    assert image_policy.action_values(frames[5:6].astype(float))[0, 1] == 7.0


def test_incremental_projection_matches_matrix_product_in_any_order(image_policy, frames):
    matrix = image_policy.embedding.matrix.double().cpu().numpy()
    for index in (5, *range(16), 5):
        expected = (frames[index].ravel() @ matrix / 255).astype(np.float32)
        np.testing.assert_array_equal(image_policy.encode_observation(frames, index)[1], expected)


def test_projection_matrix_is_standard_normal(image_policy):
    matrix = image_policy.embedding.matrix.double().cpu().numpy()
    assert matrix.shape == (7056, 64) and abs(matrix.mean()) < 0.01 and abs(matrix.std() - 1) < 0.01


def count_entries(model):
    return sum(map(len, model.policy.tables.tables))


def test_unfinished_episode_is_not_written():
    assert count_entries(make_small_model("mfec").learn(10)) == 7


def test_unfinished_episode_continues_in_next_call():
    assert count_entries(make_small_model("mfec").learn(10).learn(4, reset_num_timesteps=False)) == 14


def test_unfinished_episode_is_discarded_on_reset():
    assert count_entries(make_small_model("mfec").learn(10).learn(7)) == 14


def test_updating_normalizer_is_rejected():
    with pytest.raises(InputError, match="VecNormalize"):
        MFEC("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1")))


def test_frozen_normalizer_is_accepted():
    assert MFEC("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1"), training=False)).learn(100)._n_updates


def test_wrapper_sticky_actions_warn():
    with pytest.warns(UserWarning, match="Sticky"):
        make("mfec", "ALE/Qbert-v5", sticky_actions=0.25)


def test_emulator_sticky_actions_warn():
    with pytest.warns(UserWarning, match="Sticky"):
        MFEC("MlpPolicy", gym.make("ALE/Qbert-v5", obs_type="ram"))


def test_vae_layer_shapes_match_paper():
    vae, shapes = VAE(), []
    for layer in vae.modules():
        if isinstance(layer, th.nn.Conv2d | th.nn.ConvTranspose2d):
            layer.register_forward_hook(lambda _, __, output: shapes.append(tuple(output.shape[1:3])))
    mean, _ = vae(th.rand(3, 1, 84, 84)).chunk(2, dim=1)
    vae.decode(mean)
    assert shapes == [(32, 41), (32, 19), (64, 8), (64, 3), (64, 8), (64, 19), (32, 41), (32, 84), (2, 84)]
    assert mean.shape == (3, 32)


def test_vae_loss_matches_gaussian_elbo():
    th.manual_seed(0)
    vae, images = VAE(), th.rand(3, 1, 84, 84)
    vae.decoder[-1].bias.data[1] = -3.0  # clamps about half of the pixels' standard deviations
    with th.no_grad():
        mean, log_std = vae(images).chunk(2, dim=1)
        pixel_mean, pixel_std = vae.decode(mean)
    assert pixel_std.min() == pytest.approx(0.05)
    mu, sigma = mean.double().numpy(), log_std.double().exp().numpy()
    kl_divergence = (np.log(1 / sigma) + (sigma**2 + mu**2) / 2 - 0.5).sum()
    expected = (kl_divergence - norm.logpdf(images, pixel_mean, pixel_std).sum()) / 3
    assert vae_loss(images, pixel_mean, pixel_std, mean, log_std).item() == pytest.approx(expected, rel=1e-5)


def test_vae_micro_batches_match_full_batch_gradient(monkeypatch):
    def compute_gradients(micro_batch_size):
        monkeypatch.setattr("sb3_paper_algos.algorithms.mfec.pretraining.CPU_MICRO_BATCH_SIZE", micro_batch_size)
        settings = {"embedding": "vae", "vae_steps": 7, "vae_updates": 1, "vae_batch_size": 5, "device": "cpu"}
        model = make_small_model("mfec", RandomEnv(FRAME_SPACE), "CnnPolicy", **settings).learn(14)
        return [weight.grad for weight in model.policy.parameters()]

    th.testing.assert_close(compute_gradients(2), compute_gradients(5), atol=1e-4, rtol=1e-3)


def make_vae_model(**overrides):
    settings = {"embedding": "vae", "vae_steps": 14, "vae_updates": 3, "vae_batch_size": 4}
    return make_small_model("mfec", RandomEnv(FRAME_SPACE), "CnnPolicy", **settings, **overrides)


def copy_vae_weights(model):
    return {name: weight.clone() for name, weight in model.policy.embedding.state_dict().items()}


@pytest.fixture(scope="module")
def vae_run():
    """A model after 14 steps of pretraining and 14 of control, its initial VAE weights, and its stderr."""
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        model = make_vae_model(verbose=1)
        initial_weights = copy_vae_weights(model)
        model.learn(28)
    return model, initial_weights, stderr.getvalue()


def test_pretraining_updates_vae(vae_run):
    model, initial_weights, _ = vae_run
    assert not is_bitwise_equal(initial_weights, copy_vae_weights(model))


def test_pretraining_steps_write_no_entries(vae_run):
    assert count_entries(vae_run[0]) == 14


def test_verbose_pretraining_shows_progress(vae_run):
    assert "VAE" in vae_run[2]


def test_loaded_vae_weights_stay_frozen(vae_run, tmp_path):
    vae_run[0].save_vae(tmp_path / "vae")
    model = make_vae_model(seed=1, vae_weights=tmp_path / "vae.zip").learn(7)
    assert is_bitwise_equal(copy_vae_weights(vae_run[0]), copy_vae_weights(model)) and model._n_updates == 1


def test_mfec_learns_cartpole():
    assert (
        evaluate(make("mfec", "CartPole-v1", seed=0).learn(40_000), episodes=10).mean_return > 100
    )  # random policy: 22
