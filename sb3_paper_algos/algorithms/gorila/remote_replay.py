"""Replay buffers on a cluster: the server that owns and checkpoints one, and the client in other processes."""

from pathlib import Path
from typing import Any

import numpy as np

from sb3_paper_algos.distributed.ray_cluster import import_ray
from sb3_paper_algos.replay.buffer import Replay, Transitions
from sb3_paper_algos.serialization.checkpoint_store import CheckpointStore


class ReplayServer:
    """Owns the replay buffer of one actor.

    :param directory: The checkpoint directory, or None. The buffer is restored from its latest checkpoint.
    """

    def __init__(self, replay: Replay, directory: Path | None) -> None:
        self._replay = replay
        self._store = directory and CheckpointStore(directory)
        if self._store and (state := self._store.read_latest()):
            replay.validate_state(state)
            replay.restore_state(state)
            replay.mark_discontinuity()

    def save_checkpoint(self) -> None:
        if self._store and self.get_size():
            self._store.write_checkpoint(self._replay.capture_state())

    def get_size(self) -> int:
        return self._replay.size()

    def add_steps(self, steps: list[tuple], is_contiguous: bool) -> int:
        """Return the new size. ``is_contiguous`` is False if steps before these were lost."""
        if not is_contiguous:
            self._replay.mark_discontinuity()
        for step in steps:
            self._replay.add(*step)
        return self.get_size()

    def sample(self, batch_size: int) -> Transitions:
        return self._replay.gather_transitions(self._replay.sample_indices(batch_size, self._replay.rng))


class RemoteReplay:
    """The ``replay_buffer`` of an actor or a learner when the replay servers are separate Ray actors."""

    def __init__(self) -> None:
        self._unsent_steps: list[tuple] = []
        self._is_contiguous = False
        self._sizes: dict[Any, int] = {}  # by server handle

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict]) -> None:
        timeouts = [{"TimeLimit.truncated": info.get("TimeLimit.truncated", False)} for info in infos]
        self._unsent_steps.append((obs, next_obs, action, reward, done, timeouts))

    def send_steps(self, server: Any) -> int:
        """Send the steps added since the last call, and return the server's new size."""
        object_ref = server.add_steps.remote(self._unsent_steps, self._is_contiguous)
        self._unsent_steps, self._is_contiguous = [], False  # stays False if the call fails
        size = import_ray().get(object_ref)
        self._is_contiguous = True
        return size

    def select_servers(self, servers: list[Any], min_size: int) -> bool:
        """Select the servers with more than ``min_size`` steps for sampling. Returns whether there is any."""
        sizes = import_ray().get([server.get_size.remote() for server in servers])
        self._sizes = {server: size for server, size in zip(servers, sizes, strict=True) if size > min_size}
        return bool(self._sizes)

    def sample(self, batch_size: int, rng: np.random.Generator) -> Transitions:
        """Sample uniformly from all transitions of the selected servers."""
        sizes = np.array(list(self._sizes.values()))
        counts = zip(self._sizes, rng.multinomial(batch_size, sizes / sizes.sum()).tolist(), strict=True)
        batches = import_ray().get([server.sample.remote(count) for server, count in counts if count])
        return Transitions(*map(_concatenate_field, zip(*batches, strict=True)))


def _concatenate_field(values: Any) -> Any:
    if isinstance(values[0], dict):
        return {key: _concatenate_field([value[key] for value in values]) for key in values[0]}
    return np.concatenate(values)
