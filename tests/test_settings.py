import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pytest

from sb3_paper_algos import InputError, make
from sb3_paper_algos.settings import PositiveFloat, PositiveInt, validate_value
from tests.small_models import get_weights, is_bitwise_equal, make_small_model


@pytest.mark.parametrize(
    ("value", "hint", "expected"),
    [
        ("50k", PositiveInt | None, 50_000),
        (np.float32(3), int, 3),
        (np.int64(3), float, 3.0),
        (3.0, int | float, 3),
        (3, float | int, 3.0),
        (np.True_, bool, True),
        (Path("logs"), str | None, "logs"),
        (("1e2", 2.0), list[PositiveInt], [100, 2]),
        ([1, "step"], int | tuple[int, str], (1, "step")),
        ({"pi": ("8",)}, dict[str, list[int]], {"pi": [8]}),
        (abs, float | Callable[[float], float], abs),
    ],
)
def test_value_is_converted_to_annotated_type(value, hint, expected):
    assert repr(validate_value("setting", value, hint)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (True, int),
        (2**63, int),
        (10**400, float),
        (math.inf, float),
        (0, PositiveFloat),
        (1, bool),
        ("true", bool),
        (b"logs", str),
        ({1, 2}, list[int]),
        ([1], tuple[int, int]),
        ([("key", 1)], dict[str, Any]),
        (["mean"], Literal["mean", "sum"]),
        (int, type[str]),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_value_of_other_type_is_rejected(value, hint):
    with pytest.raises(InputError, match="setting must be"):
        validate_value("setting", value, hint)


@pytest.mark.parametrize("algo", ["dqn2015", "dqn"])
def test_boolean_verbose_is_accepted(algo):
    assert make(algo, "CartPole-v1", verbose=False, buffer_size=10).verbose == 0


@pytest.mark.parametrize("algo", ["dqn2015", "a3c"])
def test_infinite_max_grad_norm_disables_clipping(algo):
    weights = [get_weights(make_small_model(algo, max_grad_norm=limit).learn(40)) for limit in (math.inf, None)]
    assert is_bitwise_equal(*weights)


def test_infinite_max_grad_norm_survives_save_load(tmp_path):
    model = make_small_model("dqn2015", max_grad_norm=math.inf)
    model.save(tmp_path / "model")
    assert type(model).load(tmp_path / "model").max_grad_norm == math.inf
