"""MFEC's policy: an embedding, and one episodic memory table for each action."""

import math
import threading
from typing import Any, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn
from xxhash import xxh3_64_intdigest

from sb3_paper_algos.algorithms.mfec import vae
from sb3_paper_algos.algorithms.mfec.embeddings import Embedding, IdentityEmbedding, NetworkEmbedding, RandomProjection
from sb3_paper_algos.algorithms.mfec.episodic_memory import EpisodicMemory
from sb3_paper_algos.algorithms.mfec.index import NeighborQuery
from sb3_paper_algos.base.policy import QValuePolicy, mark_equivalent_to_act
from sb3_paper_algos.errors import SettingError
from sb3_paper_algos.observations import get_batch_size, map_obs
from sb3_paper_algos.settings import PositiveInt

EmbeddingName = Literal["auto", "projection", "identity", "vae"]
Eviction = Literal["used", "updated"]
Underfull = Literal["optimistic", "mean"]
EncodedState = tuple[int, np.ndarray]  # an observation's digest and its key

# `predict` may be called from any thread. Embedding and searching share buffers, and a write reallocates the keys.
TABLE_LOCK = threading.RLock()


class EpisodicMemoryList(nn.Module):
    """Exposes the tables as tensors in a state dict. Loading a state dict resizes them."""

    def __init__(self, tables: list[EpisodicMemory]) -> None:
        super().__init__()
        self.tables = tables

    def __getitem__(self, action: int) -> EpisodicMemory:
        return self.tables[action]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for action, table in enumerate(self.tables):
            destination.update(
                {f"{prefix}{action}.{name}": th.from_numpy(array) for name, array in table.get_state().items()}
            )

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing_keys: list[str], *_: Any
    ) -> None:
        for action, table in enumerate(self.tables):
            keys = {name: f"{prefix}{action}.{name}" for name in EpisodicMemory.STATE_FIELDS}
            missing = [key for key in keys.values() if key not in state_dict]
            missing_keys.extend(missing)
            if not missing:
                with TABLE_LOCK:
                    table.set_state({name: state_dict[key].cpu().numpy() for name, key in keys.items()})


class MFECPolicy(QValuePolicy):
    """Estimates action values from one table of keys and returns for each action.

    :class:`MFEC` passes its own settings for ``k`` to ``key_size``.

    :param observation_space: The observation space of one env.
    :param action_space: A discrete action space.
    :param lr_schedule: Accepted for compatibility with SB3. The policy has no optimizer.
    :param k: Number of nearest neighbors averaged for a state that is not stored. At most ``entries_per_action``.
    :param entries_per_action: Capacity of each action's table, in entries.
    :param eviction: Whether a full table evicts its least recently "used" or its least recently "updated" entry.
    :param underfull: The value of an unknown state while a table has fewer than ``k`` entries. "optimistic" is
        infinity, and "mean" is the mean of the entries, or 0 in an empty table.
    :param exact_search_entries: Table size, in entries, from which the search is approximate. None keeps it exact.
    :param embedding: The map from observations to keys: "projection", "identity", "vae" or "auto". "auto" selects the
        identity for observations of up to ``key_size`` elements, and the random projection otherwise.
    :param key_size: Number of float32 elements in a key of the projection or the VAE. The VAE needs an even number.
    :param features_extractor_class: If given, the output of this network is the key. The network is never trained.
    :param features_extractor_kwargs: Keywords of ``features_extractor_class``.
    :param normalize_images: Whether images are divided by 255 before the features extractor.
    :raises InputError: If ``embedding`` conflicts with ``features_extractor_class`` or with the observation space.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Any = None,
        k: PositiveInt = 11,
        entries_per_action: PositiveInt = 1_000_000,
        eviction: Eviction = "used",
        underfull: Underfull = "optimistic",
        exact_search_entries: PositiveInt | None = 2048,
        embedding: EmbeddingName = "auto",
        key_size: PositiveInt = 64,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
    ) -> None:
        self._record_init_arguments(locals())
        super().__init__(observation_space, action_space, normalize_images=normalize_images)
        if features_extractor_class is None:
            self.embedding = self._create_embedding(embedding, key_size)
        elif embedding == "auto":
            extractor = features_extractor_class(observation_space, **features_extractor_kwargs or {})
            self.embedding = NetworkEmbedding(observation_space, extractor, extractor.features_dim, normalize_images)
        else:
            raise SettingError(f"features_extractor_class needs embedding='auto', got {embedding=}")
        underfull_value = math.inf if underfull == "optimistic" else None
        table_args = (self.embedding.key_size, k, entries_per_action, exact_search_entries, eviction == "used")
        self.tables = EpisodicMemoryList([EpisodicMemory(*table_args, underfull_value) for _ in range(action_space.n)])
        self._query = NeighborQuery(self.embedding.key_size, k)

    def _create_embedding(self, name: EmbeddingName, key_size: int) -> Embedding:
        space: Any = self.observation_space
        if name == "vae":
            if not is_image_space(space) or space.shape[1:] != (vae.IMAGE_SIZE, vae.IMAGE_SIZE) or key_size % 2:
                raise SettingError(f"embedding='vae' needs 84x84 images and an even key_size, got {space}, {key_size=}")
            return NetworkEmbedding(space, vae.VAE(space.shape[0], key_size // 2), key_size, normalize_images=True)
        if name == "identity" or (name == "auto" and spaces.flatdim(space) <= key_size):
            return IdentityEmbedding(space)
        return RandomProjection(space, key_size)

    def encode_observation(self, obs: Any, index: int) -> EncodedState:
        """Compute the digest and the key of one observation. The digest hashes the observation, not the key.

        :param obs: A batch of shape (batch_size, *obs_shape), or a dict of such arrays.
        :param index: The observation's index in the batch.
        :return: A 63-bit digest and a float32 key of shape (key_size,).
        """
        space: Any = self.observation_space
        if isinstance(obs, dict):
            single_obs: Any = {name: np.asarray(obs[name][index], subspace.dtype) for name, subspace in space.items()}
            content = b"".join(map(_get_array_bytes, single_obs.values()))
        else:
            single_obs = np.asarray(obs[index], space.dtype)
            content = _get_array_bytes(single_obs)
        return xxh3_64_intdigest(content) >> 1, self.embedding.compute_key(single_obs)  # 63 bits fit an int64

    def estimate_values(self, state: EncodedState, training: bool) -> list[float]:
        """Estimate the value of each action. The caller must hold ``TABLE_LOCK``.

        :param state: The result of ``encode_observation``.
        :param training: Whether the lookup updates the access times and the neighbor caches.
        :return: One value for each action.
        """
        digest, self._query.key[:] = state
        return [table.estimate_value(digest, self._query, training) for table in self.tables.tables]

    def action_values(self, obs: Any) -> np.ndarray:
        """Estimate action values without modifying the tables. This method is thread-safe.

        :param obs: A batch of shape (batch_size, *obs_shape), or a dict of such arrays.
        :return: Shape (batch_size, n_actions). With ``underfull="optimistic"``, values may be infinite.
        """
        with TABLE_LOCK:
            return np.array(
                [
                    self.estimate_values(self.encode_observation(obs, i), training=False)
                    for i in range(get_batch_size(obs))
                ]
            )

    @mark_equivalent_to_act
    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return th.as_tensor(self.act(map_obs(observation, lambda tensor: tensor.cpu().numpy())))


def _get_array_bytes(array: np.ndarray) -> bytes:
    return (array + 0 if array.dtype.kind == "f" else array).tobytes()  # adding 0 turns -0.0 into 0.0
