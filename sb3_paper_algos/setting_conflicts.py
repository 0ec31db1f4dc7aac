"""Settings that another setting overrides or disables, so that giving them would have no effect."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from sb3_paper_algos.errors import SettingError

Parameters = Mapping[str, inspect.Parameter]
Getter = Callable[[str], Any]  # a setting's effective value, by its dotted name; None if it has none

_OPTIMIZER = "policy_kwargs.optimizer_class"
_EXTRACTOR = "policy_kwargs.features_extractor_class"
_EXTRACTOR_KWARGS = "policy_kwargs.features_extractor_kwargs"
_WEIGHT_DECAY = "policy_kwargs.optimizer_kwargs.weight_decay"
_ABSENT = object()
_allows_unused = ContextVar("allows_unused", default=False)


@dataclass(frozen=True)
class ConflictRule:
    """``settings`` have no effect while ``applies`` holds.

    :param keyword: The controlling setting. The rule applies to the classes that accept it.
    :param applies: The condition, given a getter of the effective settings.
    :param reason: Completes the message "X has no effect".
    :param is_switch: Giving ``keyword`` in the same call is deliberate, as in an ablation, and is accepted.
    :param checks_defaults: Reject a setting at its default value too.
    """

    settings: tuple[str, ...]
    keyword: str
    applies: Callable[[Getter], Any]
    reason: str
    is_switch: bool = False
    checks_defaults: bool = False


def _create_switch_rule(keyword: str, disabling_value: Any, *settings: str) -> ConflictRule:
    reason = f"with {keyword}={disabling_value!r}; change {keyword} too"
    return ConflictRule(settings, keyword, lambda get: get(keyword) == disabling_value, reason, is_switch=True)


def _create_duplicate_rule(name: str, default: Any) -> ConflictRule:
    nested = f"replay_buffer_kwargs.{name}"

    def values_differ(get: Getter) -> bool:
        return get(nested) is not None and get(name) not in (default, get(nested))

    reason = f"when {name} and {nested} differ; give only {name}"
    return ConflictRule((name, nested), "replay_buffer_kwargs", values_differ, reason)


def _optimizer_lacks_keyword(get: Getter, keyword: str) -> bool:
    if not isinstance(optimizer := get(_OPTIMIZER), type):
        return False
    parameters = inspect.signature(optimizer).parameters
    return keyword not in parameters and all(
        parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()
    )


def _optimizer_overrides_decay_form(get: Getter) -> bool:
    from torch.optim import AdamW

    is_adamw = isinstance(get(_OPTIMIZER), type) and issubclass(get(_OPTIMIZER), AdamW)
    if is_adamw or get("policy_kwargs.optimizer_kwargs.decoupled_weight_decay"):
        return get("decay_form") == "coupled"
    return get("decay_form") == "decoupled" and _optimizer_lacks_keyword(get, "decoupled_weight_decay")


def _has_default_extractor(get: Getter) -> bool:
    """Whether the default features extractor is used. A custom policy class may define another."""
    policy = get("policy")
    return get(_EXTRACTOR) is None and (policy is None or (isinstance(policy, str) and "." not in policy))


_VAE_TRAINING_SETTINGS = ("vae_steps", "vae_updates", "vae_batch_size", "vae_learning_rate")
_OU_SETTINGS = ("ou_theta", "ou_sigma", "ou_dt")
CONFLICT_RULES = (
    ConflictRule(
        ("exploration_steps", "exploration_starts"),
        "exploration_fraction",
        lambda get: get("exploration_fraction") is not None,
        "with exploration_fraction, which replaces the step-based schedule; give only one of them",
    ),
    ConflictRule(
        ("exploration_initial_eps",),
        "exploration_steps",
        lambda get: get("exploration_steps") == 0 and get("exploration_fraction") is None,
        "with exploration_steps=0; change exploration_steps too",
        is_switch=True,
    ),
    _create_switch_rule("exploration_updates", 0, "exploration_initial_eps"),
    _create_switch_rule(
        "successor_policy", "random", "exploration_steps", "exploration_initial_eps", "exploration_final_eps"
    ),
    _create_switch_rule("reward_updates", 0, "reward_updates_decay", "reward_interval_steps", "rewarded_share"),
    _create_switch_rule("target_network", False, "target_update_interval", "target_update_unit", "tau"),
    _create_switch_rule("target_networks", False, "target_statistics", "tau"),
    _create_switch_rule("held_out_states", 0, "held_out_interval_steps"),
    _create_switch_rule("outlier_stds", None, "outlier_window_updates"),
    _create_switch_rule("batch_norm", False, "batch_norm_momentum"),
    _create_switch_rule("critic_weight_decay", 0, "decay_form", "decayed_parameters"),
    _create_switch_rule("action_noise", None, *_OU_SETTINGS),
    _create_switch_rule("use_sde", False, "sde_sample_freq", "use_sde_at_warmup"),
    _create_switch_rule("use_rms_prop", False, "rms_prop_eps"),
    _create_duplicate_rule("n_steps", 1),
    _create_duplicate_rule("gamma", 0.99),
    ConflictRule(
        tuple(f"replay_buffer_kwargs.{name}" for name in ("buffer_size", "n_envs")),
        "replay_buffer_kwargs",
        lambda get: True,
        "since the algorithm passes its own value; remove it from replay_buffer_kwargs",
    ),
    ConflictRule(
        _OU_SETTINGS,
        "action_noise",
        lambda get: get("noise_type") or get("action_noise") not in ("ou", None),
        "with a noise_type or another action_noise; it needs action_noise='ou'",
    ),
    ConflictRule(
        ("action_noise",),
        "action_noise",
        lambda get: get("noise_type"),
        "with noise_type, which replaces it; give only one of them",
        checks_defaults=True,
    ),
    ConflictRule(
        ("learning_rate",),
        "actor_learning_rate",
        lambda get: None not in (get("actor_learning_rate"), get("critic_learning_rate")),
        "with both actor_learning_rate and critic_learning_rate, which override it",
    ),
    ConflictRule(
        ("target_statistics",),
        "batch_norm",
        lambda get: get("batch_norm") is False and _has_default_extractor(get) and not get(_EXTRACTOR_KWARGS),
        "with batch_norm=False; change batch_norm too",
        is_switch=True,
    ),
    ConflictRule(
        (_WEIGHT_DECAY,),
        "critic_weight_decay",
        lambda get: get("critic_weight_decay") not in (0, get(_WEIGHT_DECAY)),
        "on the critic's decayed_parameters, where critic_weight_decay overrides it; give critic_weight_decay too",
        is_switch=True,
    ),
    ConflictRule(
        ("critic_weight_decay",),
        "critic_weight_decay",
        lambda get: get("critic_weight_decay") and _optimizer_lacks_keyword(get, "weight_decay"),
        "with an optimizer_class that takes no weight_decay",
    ),
    ConflictRule(
        ("decay_form",),
        "decay_form",
        lambda get: get("critic_weight_decay") and _optimizer_overrides_decay_form(get),
        "with an optimizer that always uses the other decay_form; remove it, or use Adam",
        checks_defaults=True,
    ),
    ConflictRule(
        (*_VAE_TRAINING_SETTINGS, "vae_weights"),
        "embedding",
        lambda get: get("embedding") != "vae",
        "without the VAE; it needs embedding='vae'",
    ),
    ConflictRule(
        _VAE_TRAINING_SETTINGS,
        "vae_weights",
        lambda get: get("vae_weights") is not None,
        "with vae_weights, which skips the VAE's training",
        is_switch=True,
    ),
    ConflictRule(
        ("key_size",),
        "embedding",
        lambda get: get("embedding") == "identity" or get(_EXTRACTOR),
        "with embedding='identity' or a features_extractor_class, whose output is the key",
    ),
    ConflictRule((_EXTRACTOR_KWARGS,), "embedding", _has_default_extractor, "without a features_extractor_class"),
    ConflictRule(
        ("n_workers",),
        "n_actors",
        lambda get: None not in (counts := (get("n_actors"), get("n_learners"))) and get("n_workers") not in counts,
        "with both n_actors and n_learners, which override it",
    ),
    ConflictRule(
        ("policy_kwargs.activation_fn",),
        "max_grad_norm",  # selects the DQN and asynchronous classes, whose CnnPolicy adds no hidden layer
        lambda get: (
            get("policy") == "CnnPolicy"
            and _has_default_extractor(get)
            and not get("policy_kwargs.net_arch")
            and not get(f"{_EXTRACTOR_KWARGS}.activation_fn")
        ),
        "on a CnnPolicy without net_arch; give features_extractor_kwargs.activation_fn instead",
    ),
)


def _get_nested_value(settings: Any, dotted_name: str, default: Any = _ABSENT) -> Any:
    for key in dotted_name.split("."):
        if not isinstance(settings, Mapping) or key not in settings:
            return default
        settings = settings[key]
    return settings


def find_unused_settings(parameters: Parameters, values: Mapping[str, Any]) -> Iterator[tuple[str, ConflictRule]]:
    """Yield each setting that has no effect under ``values``, whether given or not, with the matching rule."""
    effective = {
        name: parameter.default for name, parameter in parameters.items() if parameter.default is not parameter.empty
    } | {**values}
    for rule in CONFLICT_RULES:
        names = [name for name in rule.settings if name.partition(".")[0] in parameters]
        if names and rule.keyword in parameters and rule.applies(lambda name: _get_nested_value(effective, name, None)):
            yield from ((name, rule) for name in names)


def find_removable_keys(parameters: Parameters, values: Mapping[str, Any]) -> list[str]:
    """Return the top-level keys to remove from an overridden config, so that its export is a valid config."""
    return [
        name
        for name, rule in find_unused_settings(parameters, values)
        if not rule.is_switch and "." not in "".join(rule.settings) and _is_given(name, rule, parameters, values)
    ]


def _is_given(name: str, rule: ConflictRule, parameters: Parameters, given: Mapping[str, Any]) -> bool:
    """A default value does not count, so that a complete list of settings is accepted."""
    defaults = [parameters[name].default] if name in parameters else [None, {}]
    return _get_nested_value(given, name) not in (_ABSENT, *([] if rule.checks_defaults else defaults))


def check_settings_used(
    owner: str,
    parameters: Parameters,
    given: Mapping[str, Any],
    values: Mapping[str, Any],
    varying: Collection[str] = (),
) -> None:
    """Reject a setting in ``given`` that has no effect.

    :param owner: The algorithm's name, for the message.
    :param values: The settings after ``given`` is merged. Missing ones take the defaults of ``parameters``.
    :param varying: Settings whose values are not final, such as those of a search space.
    """
    if _allows_unused.get():
        return
    for name, rule in find_unused_settings(parameters, values):
        is_deliberate = rule.keyword in varying or (rule.is_switch and rule.keyword in given)
        if not is_deliberate and _is_given(name, rule, parameters, given):
            raise SettingError(f"{owner}'s {name} has no effect {rule.reason}")


@contextmanager
def allow_unused_settings() -> Iterator[None]:
    """Suspend ``check_settings_used``, for settings that come from a stored run or are already validated."""
    token = _allows_unused.set(True)
    try:
        yield
    finally:
        _allows_unused.reset(token)
