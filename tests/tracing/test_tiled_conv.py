import gc
import weakref

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_paper_algos import DQN2013, DQN2015, make
from sb3_paper_algos.tracing import tiled_conv
from sb3_paper_algos.tracing.traced_function import TracedFunction
from tests.small_models import RandomEnv, get_weights


def make_frames(rng, shape, sprites):
    """Sprites on a striped background; for None, noise, in which no two tiles are equal."""
    batch, channels, height, width = shape
    images = np.tile(rng.integers(256, size=(1, 4, 1, channels)), (batch, height // 4, width, 1))
    for image in list(images) * (sprites or 0):
        row, column = rng.integers(min(height, width) - 5, size=2)
        image[row : row + 5, column : column + 3] = rng.integers(256, size=(5, 3, channels))
    return th.as_tensor(rng.integers(256, size=images.shape) if sprites is None else images).byte().permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("cls", "shape"), [(DQN2015, (16, 4, 84, 84)), (DQN2015, (2, 4, 84, 84)), (DQN2013, (1, 2, 44, 60))]
)
def test_tiled_convolution_matches_eager_torch(cls, shape, monkeypatch):
    network = cls("CnnPolicy", RandomEnv(spaces.Box(0, 255, shape[1:], np.uint8)), seed=0).q_net
    rng, sums, sum_entries = np.random.default_rng(0), [], tiled_conv._sum_entries
    monkeypatch.setattr(tiled_conv, "_sum_entries", lambda *arguments: sums.append(sum_entries(*arguments)))
    pixels = make_frames(rng, shape, 1)

    def compute_gradients(_):
        q = network(pixels)
        return q.detach(), th.autograd.grad((q * q).mean() * 48, list(network.parameters()))

    traced_function = TracedFunction(compute_gradients, network)
    many_sprites = shape[2] // 8  # too many_sprites for the third layer's tiles
    for sprites in (1, 1, None, many_sprites, 1, None, 1):
        pixels.copy_(make_frames(rng, shape, sprites)), sums.clear()
        for parameter in network.parameters():
            parameter.data.mul_(1.01)
        th.testing.assert_close(traced_function(), compute_gradients(None), atol=2e-6, rtol=1e-4)
        assert len(sums) == {1: 3 if len(pixels) == 16 else 2, many_sprites: 2, None: 0}[sprites]


def test_atari_training_matches_eager_mode():
    def train_model(route):
        settings = {"learning_starts": 200, "held_out_states": 0, "learning_rate": 0.01, "update_route": route}
        return get_weights(make("double_dqn", "ALE/Seaquest-v5", seed=0, **settings).learn(220))

    th.testing.assert_close(train_model("auto"), train_model("eager"), atol=2e-5, rtol=1e-3)


def test_deleted_model_frees_replay_buffer():
    model = make("dqn2015", "ALE/Pong-v5", learning_starts=40, held_out_states=0).learn(48)
    replay = weakref.ref(model.replay_buffer)
    del model
    gc.collect()
    assert replay() is None
