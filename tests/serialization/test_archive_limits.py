"""A file that claims a huge size is rejected from its headers, before anything is allocated."""

import io
import json
import zipfile

import numpy as np
import pytest

from sb3_paper_algos import DQN2015, InputError
from sb3_paper_algos.serialization import size_limits
from tests.small_models import make_small_model


@pytest.fixture
def members():
    make_small_model("dqn2015").save(stream := io.BytesIO())
    with zipfile.ZipFile(stream) as zipped:
        return {name: zipped.read(name) for name in zipped.namelist()}


def write_zip(members, claimed_sizes=()):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in members.items():
            zipped.writestr(name, content)
        for name, size in claimed_sizes:
            zipped.getinfo(name).file_size = size
    return stream


def test_repacked_model_loads(members):
    assert DQN2015.load(write_zip(members)).gamma == 0.99


def test_archive_above_expansion_limit_is_rejected(members):
    with pytest.raises(InputError, match=r"archive takes 2,\d+,\d+,\d+ bytes, above the limit"):
        DQN2015.load(write_zip(members, [("policy.pth", 2 * 10**9)]))


def test_state_dict_above_expansion_limit_is_rejected(members):
    members["policy.pth"] = write_zip({"archive/data/0": b""}, [("archive/data/0", 2 * 10**9)]).getvalue()
    with pytest.raises(InputError, match=r"policy\.pth: .* above the limit"):
        DQN2015.load(write_zip(members))


def test_oversized_text_member_is_rejected(members, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_JSON_BYTES", 1000)
    with pytest.raises(InputError, match=r"member 'data' takes .* above the limit of 1,000"):
        DQN2015.load(write_zip(members))


def test_array_header_larger_than_member_is_rejected(members):
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**5)}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    members[next(name for name in members if name.endswith(".npy"))] = stream.getvalue()
    with pytest.raises(InputError, match=r"shape \(1000000, 100000\) takes 800,000,000,000 bytes"):
        DQN2015.load(write_zip(members))


def test_oversized_space_is_rejected(members):
    data = json.loads(members["data"])
    data["fields"]["observation_space"]["value"][1] |= {"low": 0, "high": 1, "shape": [10**6, 10**5]}
    with pytest.raises(InputError, match=r"observation_space: .* above the limit"):
        DQN2015.load(write_zip(members | {"data": json.dumps(data)}))
