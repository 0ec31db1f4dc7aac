"""Every use of a private API of Ray. tests/distributed/test_ray_internals.py fails if one of them changes."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def reset_auth_token_cache() -> None:
    """Make Ray read ``RAY_AUTH_TOKEN`` again. It caches the token for the lifetime of the process."""
    importlib.import_module("ray._raylet").AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Make ``ray.init`` use 127.0.0.1 as the node's address. Ray reads the equivalent variable only on import."""
    constants: Any = importlib.import_module("ray._private.ray_constants")
    previous, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = previous


def get_ready_method(actor_handle: Any) -> Any:
    """The remote method that returns once the actor's constructor has finished."""
    return actor_handle.__ray_ready__
