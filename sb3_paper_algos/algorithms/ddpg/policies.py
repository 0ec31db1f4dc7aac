"""DDPG's policies. Attribute names are those of SB3's DDPG."""

import copy
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_paper_algos.algorithms.ddpg.networks import Actor, Critic
from sb3_paper_algos.base.policy import NetworkPolicy, mark_equivalent_to_act
from sb3_paper_algos.errors import SettingError
from sb3_paper_algos.networks.layers import NormFactory
from sb3_paper_algos.networks.torsos import DDPGPixelTorso
from sb3_paper_algos.optim.optimizers import Adam
from sb3_paper_algos.settings import NonNegativeFloat, PositiveFloat, PositiveInt, PositiveUnitFloat
from sb3_paper_algos.tracing.inference import Inference
from sb3_paper_algos.tracing.module_modes import set_module_mode
from sb3_paper_algos.tracing.traceable import traceable

BatchNormSetting = bool | Literal["renorm"]
DecayForm = Literal["decoupled", "coupled"]
DecayedParameters = Literal["all", "weights", "hidden_weights"]


class DDPGPolicy(NetworkPolicy):
    """An actor, a critic and their targets. It accepts the keywords of SB3's DDPG policies.

    ``batch_norm`` and the keywords after it are set by :class:`DDPG2016`, not through ``policy_kwargs``.

    :param observation_space: The env's observation space.
    :param action_space: The env's action space.
    :param lr_schedule: The learning rate as a function of the remaining progress.
    :param net_arch: Units per hidden layer, or a dict with such lists for the actor ("pi") and the critic ("qf"). None
        uses ``paper_net_arch``.
    :param activation_fn: The activation class of the hidden layers.
    :param features_extractor_class: The features extractor class; None uses the policy's ``default_extractor``.
    :param features_extractor_kwargs: Keywords for the features extractor.
    :param normalize_images: Whether to divide uint8 images by 255.
    :param optimizer_class: The class of both optimizers.
    :param optimizer_kwargs: Keywords for the optimizer, except ``lr``.
    :param n_critics: Must be 1; accepted for compatibility with SB3.
    :param share_features_extractor: Must be False; accepted for compatibility with SB3.
    :param action_layer: The critic's hidden layer that receives the action, counted from 1. None uses
        ``paper_action_layer``.
    :param output_bound: The output layers are initialized uniformly in [-output_bound, output_bound]. None uses
        ``paper_output_bound``.
    :param batch_norm: Whether to use batch normalization; "renorm" selects sb3-contrib's batch renormalization.
    :param batch_norm_momentum: The weight of each batch in the running statistics.
    :param critic_weight_decay: The critic's L2 weight decay coefficient.
    :param decayed_parameters: The critic's parameters that decay: "all", "weights" (matrices and kernels), or
        "hidden_weights" (those except the output layer's).
    :param target_networks: False computes targets with the online networks (the paper's ablation).
    :param decay_form: "decoupled" shrinks the weights directly, scaled by the learning rate; "coupled" adds the decay
        to the gradient.
    :raises SettingError: If ``net_arch`` lacks a key, or has fewer critic layers than ``action_layer``.
    """

    paper_net_arch: ClassVar[list[int]] = [400, 300]
    paper_action_layer: ClassVar[int] = 2
    paper_output_bound: ClassVar[float] = 3e-3
    action_space: spaces.Box

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Any,
        net_arch: list[PositiveInt] | dict[Literal["pi", "qf"], list[PositiveInt]] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] = Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        n_critics: Literal[1] = 1,
        share_features_extractor: Literal[False] = False,
        action_layer: PositiveInt | None = None,
        output_bound: PositiveFloat | None = None,
        batch_norm: BatchNormSetting = True,
        batch_norm_momentum: PositiveUnitFloat = 0.1,
        critic_weight_decay: NonNegativeFloat = 0.01,
        decayed_parameters: DecayedParameters = "hidden_weights",
        target_networks: bool = True,
        decay_form: DecayForm = "decoupled",
    ) -> None:
        self._init_from_arguments(locals(), squash_output=True)
        self.net_arch, self.activation_fn = self.paper_net_arch if net_arch is None else net_arch, activation_fn
        widths: Any = self.net_arch if isinstance(self.net_arch, dict) else {"pi": self.net_arch, "qf": self.net_arch}
        if len(widths) != 2 or (action_layer or 0) > max(len(widths["qf"]), 1):
            raise SettingError(
                f"net_arch={net_arch} is invalid with action_layer={action_layer}; a dict needs the keys 'pi' and "
                "'qf', and the critic needs at least action_layer hidden layers"
            )
        # The action needs a hidden layer after it, or Q would be linear in it.
        state_layers = max(min(action_layer or self.paper_action_layer, len(widths["qf"])) - 1, 0)

        network_kwargs: dict[str, Any] = {
            "observation_space": observation_space,
            "action_space": action_space,
            "normalize_images": normalize_images,
            "activation_fn": activation_fn,
            "norm": _get_norm_factory(batch_norm, batch_norm_momentum),
            "output_bound": output_bound or self.paper_output_bound,
        }
        self.actor: Actor = Actor(
            features_extractor=self.make_features_extractor(), net_arch=widths["pi"], **network_kwargs
        )
        self.critic: Critic = Critic(
            features_extractor=self.make_features_extractor(),
            net_arch=widths["qf"],
            state_layers=state_layers,
            **network_kwargs,
        )
        self.actor_target = copy.deepcopy(self.actor).eval() if target_networks else self.actor
        self.critic_target = copy.deepcopy(self.critic).eval() if target_networks else self.critic
        self.actor.optimizer = self._make_optimizer(self.actor.parameters(), lr_schedule(1))
        decayed, undecayed = _split_by_decay(self.critic, decayed_parameters)
        groups = [{"params": parameters} for parameters in (decayed, undecayed) if parameters]
        self.critic.optimizer, self._has_decayed = self._make_optimizer(groups, lr_schedule(1)), bool(decayed)
        self.set_weight_decay(critic_weight_decay, decay_form)
        self.inference = Inference(self, "_compute_actions")

    def set_weight_decay(self, weight_decay: float, form: DecayForm) -> None:
        """Set the weight decay of the critic's decayed parameter group.

        :param weight_decay: The coefficient. 0 restores the optimizer's default, which ``optimizer_kwargs`` can set.
        :param form: "decoupled" or "coupled". An optimizer that is decoupled by default stays decoupled.
        """
        optimizer = self.critic.optimizer
        if self._has_decayed:
            group, defaults = optimizer.param_groups[0], optimizer.defaults
            group["weight_decay"] = weight_decay or defaults.get("weight_decay", 0.0)
            is_decoupled = bool(weight_decay) and form == "decoupled"
            group["decoupled_weight_decay"] = is_decoupled or defaults.get("decoupled_weight_decay", False)

    @traceable()
    def _compute_actions(self, obs: Any) -> th.Tensor:
        with set_module_mode(self.actor, training=False):
            return self.actor(obs)

    def compute_scaled_actions(self, obs: Any) -> np.ndarray:
        """Return mu(s) in [-1, 1] for the batch ``obs``, with shape (batch_size, *action_shape)."""
        return self.inference(obs, self.update_route).reshape(-1, *self.action_space.shape)

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        # Rounding can make the result exceed the upper bound.
        return np.minimum(super().unscale_action(scaled_action), self.action_space.high)

    def act(self, obs: Any) -> np.ndarray:
        return self.unscale_action(self.compute_scaled_actions(obs))

    def forward(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        return self._predict(observation, deterministic)

    @mark_equivalent_to_act
    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        return self.actor(observation)

    def set_training_mode(self, mode: bool) -> None:
        self.actor.set_training_mode(mode)
        self.critic.set_training_mode(mode)
        self.training = mode


def _get_norm_factory(batch_norm: BatchNormSetting, momentum: float) -> NormFactory:
    if batch_norm == "renorm":
        from sb3_contrib.common.torch_layers import BatchRenorm1d

        return lambda width: BatchRenorm1d(width, momentum=momentum)
    return (lambda width: nn.BatchNorm1d(width, momentum=momentum)) if batch_norm else None


def _split_by_decay(critic: Critic, selection: DecayedParameters) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """Return the critic's parameters with weight decay, and those without."""
    output_weight = critic.joint_net[-1].weight

    def is_decayed(parameter: nn.Parameter) -> bool:
        return selection == "all" or (parameter.ndim > 1 and (selection == "weights" or parameter is not output_weight))

    decayed = [parameter for parameter in critic.parameters() if is_decayed(parameter)]
    return decayed, [parameter for parameter in critic.parameters() if not is_decayed(parameter)]


MlpPolicy = DDPGPolicy


class CnnPolicy(DDPGPolicy):
    """:class:`DDPGPolicy` for images, with :class:`DDPGPixelTorso` and the paper's layer sizes for pixels."""

    default_extractor = DDPGPixelTorso
    paper_net_arch: ClassVar[list[int]] = [200, 200]
    paper_action_layer = 1
    paper_output_bound = 3e-4


class MultiInputPolicy(DDPGPolicy):
    """:class:`DDPGPolicy` for ``Dict`` observations, with SB3's ``CombinedExtractor`` as the default extractor."""

    default_extractor = CombinedExtractor
