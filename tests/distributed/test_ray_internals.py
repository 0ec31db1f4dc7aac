"""The private APIs that distributed/ray_internals.py uses. No test here starts Ray."""

import inspect

import pytest
import ray
from ray._private import ray_constants, services

from sb3_paper_algos.distributed import ray_internals

ADVICE = f"Ray {ray.__version__} changed a private API; update distributed/ray_internals.py"


def test_auth_token_cache_can_be_reset():
    try:
        ray_internals.reset_auth_token_cache()
    except (AttributeError, ImportError, TypeError) as error:
        pytest.fail(f"{ADVICE}: {error}")


def test_ray_reads_loopback_constant_at_call_time():
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services.get_node_ip_address), ADVICE


def test_loopback_restriction_is_temporary(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    with ray_internals.restrict_to_loopback():
        assert ray_constants.ENABLE_RAY_CLUSTER is False
    assert ray_constants.ENABLE_RAY_CLUSTER is True


def test_actor_classes_have_ready_method():
    actor_class = ray.remote(type("Actor", (), {}))
    assert "__ray_ready__" in dir(actor_class), ADVICE
