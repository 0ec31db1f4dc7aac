"""Copies of a model, each with its own env, for workers in other processes."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import cloudpickle
import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_paper_algos.distributed.worker_sync import install_policy, serialize_policy
from sb3_paper_algos.envs.env_pickling import pickle_env


class WorkerTopology(NamedTuple):
    """The numbers of actors and learners, and whether each process runs one of both."""

    actor_count: int
    learner_count: int
    is_bundled: bool

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """The topology for the constructor keywords of any algorithm."""
        actors, learners = (settings.get(name) or settings.get("n_workers", 1) for name in ("n_actors", "n_learners"))
        return cls(actors, learners, actors == learners and settings.get("replay") != "global")

    @property
    def process_count(self) -> int:
        """The number of CPU-bound processes, which excludes shards and replay servers."""
        return self.actor_count if self.is_bundled else self.actor_count + self.learner_count


def serialize_worker_spec(model: Any) -> bytes:
    """The input of :func:`build_worker_model`."""
    base_seed, env = int(model.generators["exploration"].integers(2**31)), pickle_env(model.env_factory or model.env)
    policy = serialize_policy(model)
    return cloudpickle.dumps((type(model), model.get_attributes(), env, policy, base_seed))


def build_worker_model(worker_spec: bytes, worker_index: int, device: str = "cpu", **overrides: Any) -> Any:
    """Build a single-worker copy of the parent's model.

    :param worker_index: Gives each worker a different seed.
    :param overrides: Attributes that differ from the parent's.
    """
    cls, attributes, env, policy, base_seed = pickle.loads(worker_spec)
    seed = np.random.SeedSequence([base_seed, worker_index]).generate_state(1).item()
    model = cls(attributes.pop("policy_class"), pickle.loads(env), device=device, _init_setup_model=False)
    vars(model).update(attributes, n_workers=1, seed=seed, verbose=0, _last_obs=None, **overrides)
    model._setup_model()
    install_policy(model, policy)
    model.set_logger(Logger(None, []))
    return model
