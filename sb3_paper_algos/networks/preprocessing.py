"""Observation preprocessing and feature extraction."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_paper_algos.networks.torsos import DDPGPixelTorso, NatureTorso, Torso2013
from sb3_paper_algos.observations import map_obs
from sb3_paper_algos.tracing.tiled_conv import compute_tiled_feature_maps
from sb3_paper_algos.tracing.traceable import traceable
from sb3_paper_algos.tracing.tracer import OpTracer

_TORSOS = (NatureTorso, Torso2013, NatureCNN)  # each is `linear(cnn(x))`
_ANY_LAYOUT_EXTRACTORS = (*_TORSOS, DDPGPixelTorso, FlattenExtractor, CombinedExtractor)


def preprocess_observation(obs: Any, space: spaces.Space, normalize_images: bool) -> Any:
    """A traceable equivalent of SB3's ``preprocess_obs``, whose ``one_hot`` reads tensor values in Python."""
    if isinstance(space, spaces.Dict):
        return {
            key: preprocess_observation(obs[key], leaf_space, normalize_images) for key, leaf_space in space.items()
        }
    if isinstance(space, spaces.Discrete):
        return _encode_one_hot(obs, int(space.n), int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        columns = zip(obs.reshape(len(obs), -1).unbind(1), space.nvec.flat, space.start.flat, strict=True)
        return th.cat([_encode_one_hot(column, int(size), int(start)) for column, size, start in columns], dim=1)
    if normalize_images and is_image_space(space):
        return (obs / 255).float()
    return obs.float()


def _encode_one_hot(values: th.Tensor, size: int, start: int) -> th.Tensor:
    return th.zeros(len(values), size, device=values.device).scatter_(1, values.reshape(-1, 1).long() - start, 1.0)


class FeatureNetwork(BaseModel):
    """A network that owns its features extractor."""

    features_extractor: BaseFeaturesExtractor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if type(self.features_extractor) in _ANY_LAYOUT_EXTRACTORS:
            self.features_extractor.to(memory_format=th.channels_last)

    @traceable()
    def extract_features(self, obs: Any, features_extractor: BaseFeaturesExtractor | None = None) -> th.Tensor:
        extractor = self.features_extractor if features_extractor is None else features_extractor
        if type(extractor) in _TORSOS and self.normalize_images and is_image_space(self.observation_space):
            torso: Any = extractor
            is_rewritable = OpTracer.may_rewrite_layers() and type(torso.cnn) is nn.Sequential
            if is_rewritable and (maps := compute_tiled_feature_maps(torso.cnn, obs)) is not None:
                return torso.linear(maps)
        if type(extractor) in _ANY_LAYOUT_EXTRACTORS:
            return extractor(preprocess_observation(obs, self.observation_space, self.normalize_images))
        # A custom extractor may call `view` on its feature maps, which fails if they are channels-last.
        contiguous_obs = map_obs(obs, th.Tensor.contiguous)
        return extractor(preprocess_observation(contiguous_obs, self.observation_space, self.normalize_images))
