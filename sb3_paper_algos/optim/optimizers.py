"""The papers' optimizers, as torch optimizers that update each parameter in one fused loop."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_paper_algos.kernels.torch_internals import has_step_hooks
from sb3_paper_algos.optim import update_rules
from sb3_paper_algos.optim.fused_update import FusedUpdate
from sb3_paper_algos.settings import NonNegativeFloat, PositiveFloat, UnitFloat, checked

# In a parameter's state: the steps of its group in which it had no gradient. As in torch, Adam does not count them.
_SKIPPED_STEPS_KEY = "skipped_steps"


class _UpdatePlan(NamedTuple):
    """The prepared updates of an optimizer, which are valid while ``addresses`` are unchanged.

    :param referenced_tensors: Gradients and statistics, so that their ids in ``addresses`` are not reused.
    :param fused_updates: For each group, by the number of skipped steps.
    :param idle_states: The states of the parameters that have no gradient.
    """

    addresses: list[Any]
    referenced_tensors: list[Any]
    fused_updates: list[dict[int, FusedUpdate]]
    idle_states: list[dict[str, Any]]


class FusedOptimizer(th.optim.Optimizer):
    """Applies a rule from :mod:`update_rules`. Both of its statistics start at zero."""

    rule: Callable
    compiled_kernel: Callable
    _plan: _UpdatePlan | None = None

    # Without torch's guards against `torch.compile`, which take half a beta2 to import it.
    add_param_group = inspect.unwrap(th.optim.Optimizer.add_param_group)
    state_dict = inspect.unwrap(th.optim.Optimizer.state_dict)
    load_state_dict = inspect.unwrap(th.optim.Optimizer.load_state_dict)

    def __init__(self, params: Any, **defaults: Any) -> None:
        super().__init__(params, defaults | {"step": 0})

    def get_rule_constants(self, group: dict[str, Any]) -> tuple[float, ...]:
        """The constants of ``rule`` for the current step of the parameter group ``group``."""
        raise NotImplementedError

    # Wrapped here, as torch otherwise does for each subclass, so that `step_optimizer` can detect an override.
    @th.optim.Optimizer.profile_hook_step
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Update every parameter that has a gradient.

        :param closure: Recomputes the loss and the gradients.
        :return: The result of ``closure``, or None.
        """
        with th.enable_grad():
            loss = closure() if closure else None
        self._apply_rule()
        return loss

    step.hooked = True  # type: ignore[attr-defined]

    def _apply_rule(self) -> None:
        plan = self._plan
        if plan is None or plan.addresses != self._get_addresses():
            plan = self._plan = self._make_plan()
        for group, fused_updates in zip(self.param_groups, plan.fused_updates, strict=True):
            group["step"] += 1
            for skipped, update in fused_updates.items():
                constants = self.get_rule_constants(group | {"step": group["step"] - skipped} if skipped else group)
                update(np.array(constants, np.float32))
        if plan.idle_states:
            for state in plan.idle_states:
                state[_SKIPPED_STEPS_KEY] = state.get(_SKIPPED_STEPS_KEY, 0) + 1
            self._plan = plan._replace(addresses=self._get_addresses())

    def _get_addresses(self) -> list[Any]:
        """Everything that a plan depends on."""
        return [
            None if (grad := weight.grad) is None else (weight.data_ptr(), grad.data_ptr(), id(grad))
            for group in self.param_groups
            for weight in group["params"]
        ] + [len(self.param_groups), *map(id, chain.from_iterable(map(dict.values, self.state.values())))]

    def _make_plan(self) -> _UpdatePlan:
        fused_updates, idle_states = [], []
        for group in self.param_groups:
            arguments: dict[int, list[Any]] = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    tensors = (weight, weight.grad, *self._get_statistics(weight, group))
                    arguments[self.state[weight].get(_SKIPPED_STEPS_KEY, 0)].append(tensors)
                elif weight in self.state:
                    idle_states.append(self.state[weight])
            fused_updates.append(
                {skipped: FusedUpdate(self.rule, self.compiled_kernel, x) for skipped, x in arguments.items()}
            )
        referenced_tensors = [(weight.grad, *state.values()) for weight, state in self.state.items()]
        return _UpdatePlan(self._get_addresses(), referenced_tensors, fused_updates, idle_states)

    def list_statistics(self) -> list[th.Tensor]:
        """The statistics of all parameters, allocated now, so that they can be moved into shared memory."""
        return [
            tensor
            for group in self.param_groups
            for weight in group["params"]
            for tensor in self._get_statistics(weight, group)
        ]

    def _get_statistics(self, weight: th.Tensor, group: dict[str, Any]) -> list[th.Tensor]:
        if weight not in self.state and group["step"]:
            self.state[weight][_SKIPPED_STEPS_KEY] = group["step"]
        state = self.state[weight]
        for name in ("mean", "square"):
            if name not in state or state[name].stride() != weight.stride():
                state[name] = th.empty_like(weight).copy_(state.get(name, 0))
        return [state["mean"], state["square"]]


_DEFAULT_STEP = FusedOptimizer.step


def step_optimizer(optimizer: Any) -> None:
    """``optimizer.step()``. Without hooks, it skips torch's wrapper, which costs more than a small update."""
    if getattr(optimizer.step, "__func__", None) is not _DEFAULT_STEP or has_step_hooks(optimizer):
        optimizer.step()
    else:
        optimizer._apply_rule()


class RMSProp(FusedOptimizer):
    """DeepMind's RMSProp: ``w -= lr * g / sqrt(E[g^2] - E[g]^2 + eps)``, with no momentum on the step.

    The defaults are those of Mnih et al. 2015, and assume a loss that is summed over the batch.

    :param params: The parameters to optimize, or dicts that define parameter groups, as in torch.
    :param lr: The learning rate.
    :param alpha: The decay per step of both running averages, from 0 to 1.
    :param eps: Added inside the square root, unlike in ``torch.optim.RMSprop``.
    :param centered: False omits ``E[g]^2``.
    :param weight_decay: The coefficient of an L2 penalty: ``g += weight_decay * w``.
    :raises InputError: If a value is outside its range.
    """

    rule = staticmethod(update_rules.rmsprop)
    compiled_kernel = staticmethod(update_rules.rmsprop_kernel)

    @checked
    def __init__(
        self,
        params: Any,
        lr: NonNegativeFloat = 2.5e-4,
        alpha: UnitFloat = 0.95,
        eps: PositiveFloat = 0.01,
        centered: bool = True,
        weight_decay: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, alpha=alpha, eps=eps, centered=centered, weight_decay=weight_decay)

    def get_rule_constants(self, group: dict[str, Any]) -> tuple[float, ...]:
        rate = 1 - group["alpha"]
        return group["lr"], group["alpha"], rate * group["centered"], rate, group["eps"], group["weight_decay"]


class Adam(FusedOptimizer):
    """``torch.optim.Adam`` with the same keywords, in one fused loop.

    :param params: The parameters to optimize, or dicts that define parameter groups, as in torch.
    :param lr: The learning rate.
    :param betas: The decay per step of the running averages of the gradient and of its square, each from 0 to 1.
    :param eps: Added to the denominator, outside the square root.
    :param weight_decay: The coefficient of an L2 penalty: ``g += weight_decay * w``.
    :param decoupled_weight_decay: True applies ``w *= 1 - lr * weight_decay`` instead, as AdamW does.
    :raises InputError: If a value is outside its range.
    """

    rule = staticmethod(update_rules.adam)
    compiled_kernel = staticmethod(update_rules.adam_kernel)

    @checked
    def __init__(
        self,
        params: Any,
        lr: NonNegativeFloat = 1e-3,
        betas: tuple[UnitFloat, UnitFloat] = (0.9, 0.999),
        eps: PositiveFloat = 1e-8,
        weight_decay: NonNegativeFloat = 0.0,
        decoupled_weight_decay: bool = False,
    ) -> None:
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, lr=lr, betas=betas, eps=eps, **decay)

    def get_rule_constants(self, group: dict[str, Any]) -> tuple[float, ...]:
        (beta1, beta2), step = group["betas"], group["step"]
        correction = math.sqrt(1 - beta2**step)
        lr = group["lr"] * correction / (1 - beta1**step)
        decay = group["weight_decay"]
        coupled_decay, weight_scale = (0, 1 - group["lr"] * decay) if group["decoupled_weight_decay"] else (decay, 1)
        return lr, 1 - beta1, 1 - beta2, group["eps"] * correction, coupled_decay, weight_scale


class AdaGrad(FusedOptimizer):
    """``torch.optim.Adagrad`` at its defaults, in one fused loop: ``w -= lr * g / (sqrt(sum of g^2) + eps)``.

    :param params: The parameters to optimize, or dicts that define parameter groups, as in torch.
    :param lr: The learning rate.
    :param eps: Added to the denominator, outside the square root.
    :raises InputError: If a value is outside its range.
    """

    rule = staticmethod(update_rules.adagrad)
    compiled_kernel = staticmethod(update_rules.adagrad_kernel)

    @checked
    def __init__(self, params: Any, lr: NonNegativeFloat = 1e-2, eps: PositiveFloat = 1e-10) -> None:
        super().__init__(params, lr=lr, eps=eps)

    def get_rule_constants(self, group: dict[str, Any]) -> tuple[float, ...]:
        return group["lr"], group["eps"]
