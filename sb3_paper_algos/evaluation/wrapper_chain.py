"""Reversible edits of an env's wrappers that reproduce the observation transforms of training."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize

from sb3_paper_algos.envs.custom_wrappers import compute_array_checksums, get_custom_name, get_moments
from sb3_paper_algos.errors import InputError
from sb3_paper_algos.observations import get_obs_leaves, map_obs
from sb3_paper_algos.serialization.observation_transforms import KINDS, NORMALIZERS, Layer, describe_layer, get_shape

WrapperFactory = tuple[type, Callable[[gym.Env], gym.Env]]


def patch_attributes(scope: ExitStack, target: Any, **values: Any) -> None:
    """Set instance attributes until ``scope`` closes."""
    attributes = vars(target)
    for name, value in values.items():
        if name in attributes:
            scope.callback(attributes.__setitem__, name, attributes[name])
        else:
            scope.callback(attributes.pop, name)
        attributes[name] = value


class _VecProxy(VecEnvWrapper):
    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        return self.venv.step_wait()


def _has_class(layer: Layer | None, expected: Layer) -> bool:
    return layer is not None and all(layer[key] == expected.get(key, layer[key]) for key in ("kind", "subclass"))


class WrapperChain:
    """The layers of a Gymnasium env or of a VecEnv, innermost first. Closing ``scope`` undoes every edit.

    :param training_layers: The layers of the training env, from which user-defined subclasses are copied.
    """

    def __init__(self, layers: list[Any], scope: ExitStack, training_layers: Sequence[Any]) -> None:
        self.layers, self.scope, self.training_layers = layers, scope, training_layers

    def insert_layer(self, index: int, factory: Callable[[Any], Any]) -> int:
        """Wrap the layer at ``index - 1``, and return the index after the new wrapper."""
        inner = self.layers[index - 1]
        proxy: Any = _VecProxy(inner) if isinstance(inner, VecEnv) else gym.Wrapper(inner)
        proxy.observation_space = copy.deepcopy(inner.observation_space)  # some constructors modify the inner space
        self.layers[index:index] = proxy, factory(proxy)
        return index + 2

    def remove_layers(self, classes: Any) -> None:
        self.layers = [layer for layer in self.layers if not isinstance(layer, classes)]

    def link_layers(self) -> Any:
        """Connect the layers, and return the outermost."""
        for inner, outer in zip(self.layers, self.layers[1:], strict=False):
            patch_attributes(self.scope, outer, **{"venv" if isinstance(outer, VecEnv) else "env": inner})
        return self.layers[-1]

    def add_missing_wrappers(self, factories: Sequence[WrapperFactory], start: int) -> None:
        """Insert the wrappers that are absent from index ``start`` on, unless other preprocessing replaces them."""
        known = (*NORMALIZERS, *(cls for cls, _ in factories))
        if any(describe_layer(layer) and not isinstance(layer, known) for layer in self.layers[start:]):
            return
        for cls, factory in factories:
            matching_indices = [
                index for index in range(start, len(self.layers)) if isinstance(self.layers[index], cls)
            ]
            transform_indices = [
                index for index in range(start, len(self.layers)) if describe_layer(self.layers[index])
            ]
            start = (
                matching_indices[0] + 1
                if matching_indices
                else self.insert_layer(min(transform_indices, default=len(self.layers)), factory)
            )

    def align_transforms(self, expected: list[Layer], is_complete: bool) -> None:
        """Give the chain the ``expected`` transforms, with frozen statistics, and no other normalizer."""
        cursor, frozen = 1, []
        for description in expected:
            if description["statistics"] is None:
                cursor = self._align_transform(description, cursor)
            else:
                cursor = self._align_normalizer(description, cursor)
                frozen.append(self.layers[cursor - 1])
        for layer in [layer for layer in self.layers if isinstance(layer, NORMALIZERS) and layer not in frozen]:
            if is_complete or (env_description := describe_layer(layer)) is None:
                self.layers.remove(layer)
            elif all(moments.count < 1 for moments in get_obs_leaves(layer.obs_rms)):
                raise InputError(
                    f"the model has no statistics for {type(layer).__name__}, and the env's were never updated; "
                    "pass an env that has the training statistics"
                )
            else:
                self._freeze_normalizer(layer, env_description)

    def align_custom_wrappers(self, expected: list[dict[str, Any]]) -> list[str]:
        """Assign frozen training moments to user-defined wrappers, and return the remaining differences."""
        differences, unmatched = [], list(self.layers)
        for description in expected:
            name = description["name"]
            wrapper = next((layer for layer in unmatched if get_custom_name(layer) == name), None)
            if wrapper is None:
                differences.append(f"the env lacks the wrapper {name}")
                continue
            unmatched.remove(wrapper)
            for attribute in get_moments(wrapper).keys() & description["moments"].keys():
                moments = copy.copy(vars(wrapper)[attribute])
                vars(moments).update(description["moments"][attribute], update=lambda *_, **__: None)
                patch_attributes(self.scope, wrapper, **{attribute: moments})
            checksums, training_checksums = compute_array_checksums(wrapper), description["checksums"]
            changed = [
                attribute
                for attribute in training_checksums
                if checksums.get(attribute) != training_checksums[attribute]
            ]
            changed += description["moments"].keys() - get_moments(wrapper).keys()
            differences += [f"{name}.{attribute} differs from its training value" for attribute in changed]
        return differences

    def _rebuild_wrapper(self, expected: Layer, inner: Any) -> Any:
        """Build the described wrapper. A subclass's class and extra attributes are copied from the training env."""
        wrapper = KINDS[expected["kind"]](inner, **expected["arguments"])
        if name := expected.get("subclass"):
            source = next(
                (layer for layer in self.training_layers if _has_class(describe_layer(layer), expected)), None
            )
            if source is None:
                raise InputError(f"env does not match the model: env lacks the training env's wrapper {name}")
            attributes = {key: value for key, value in vars(source).items() if key not in vars(wrapper)}
            memo = {id(layer): inner for layer in self.training_layers} | {id(source): wrapper}
            vars(wrapper).update(copy.deepcopy(attributes, memo))
            wrapper.__class__ = type(source)
        return wrapper

    def _find_transforms(self, start: int) -> dict[int, Layer]:
        """Return the layers from index ``start`` on that change observations, except for normalizers."""
        described = {index: describe_layer(self.layers[index]) for index in range(start, len(self.layers))}
        return {index: layer for index, layer in described.items() if layer and layer["statistics"] is None}

    def _align_transform(self, expected: Layer, cursor: int) -> int:
        present = self._find_transforms(cursor)
        for index, layer in present.items():
            if all(layer[key] == expected[key] for key in ("kind", "output_shape")):
                return index + 1
        if expected["kind"] in ("other", "vec_other"):
            if expected["input_shape"] == expected["output_shape"]:  # the space check cannot detect this
                raise InputError("env does not match the model: env lacks an observation wrapper of the training env")
        elif not present and get_shape(self.layers[-1].observation_space) == expected["input_shape"]:
            return self.insert_layer(len(self.layers), partial(self._rebuild_wrapper, expected))
        return cursor

    def _align_normalizer(self, expected: Layer, cursor: int) -> int:
        cls, mean = KINDS[expected["kind"]], expected["statistics"]["mean"]

        def matches_shape(index: int) -> bool:
            shape = get_shape(self.layers[index - 1].observation_space)
            if isinstance(mean, dict) and isinstance(shape, dict):
                shape = {key: shape.get(key) for key in mean}
            return shape == map_obs(mean, lambda leaf: list(leaf.shape))

        stop = min(self._find_transforms(cursor), default=len(self.layers))
        for index in range(cursor, stop):
            if _has_class(describe_layer(layer := self.layers[index]), expected) and matches_shape(index):
                self._freeze_normalizer(layer, expected)
                return index + 1
        for index in filter(matches_shape, range(stop, len(self.layers) + 1)):
            cursor = self.insert_layer(index, partial(self._rebuild_wrapper, expected))
            self._freeze_normalizer(self.layers[cursor - 1], expected)
            return cursor
        raise InputError(f"env does not match the model: its observation shape is not that of {cls.__name__}'s mean")

    def _freeze_normalizer(self, normalizer: Any, description: Layer) -> None:
        def create_moments(mean: Any, var: Any) -> Any:
            if isinstance(mean, dict):
                return {key: create_moments(mean[key], var[key]) for key in mean}
            moments = RunningMeanStd()
            moments.mean, moments.var = mean, var
            return moments

        values = description["arguments"] | {"obs_rms": create_moments(**description["statistics"])}
        if isinstance(normalizer, VecNormalize):
            values |= {"training": False, "norm_reward": False, "returns": normalizer.returns.copy()}
            values |= {name: vars(normalizer).get(name) for name in ("old_obs", "old_reward")}
        else:
            values["_update_running_mean"] = False
        patch_attributes(self.scope, normalizer, **values)
