"""The record of the preset and env config that ``make`` built a model from."""

from typing import Any, NamedTuple

from sb3_paper_algos.capabilities import Capabilities


class RunMetadata(NamedTuple):
    """The values from which ``evaluate`` rebuilds a model's envs.

    :param algo: The algorithm's name in the registry.
    :param env_id: The Gymnasium id of the env.
    :param protocol: The evaluation protocol's settings.
    :param preset: The preset's name; None for the default preset or a config file.
    :param block: The config keys that describe the envs.
    :param trust: Whether ``block`` may name classes outside the allow-list. ``load`` sets it from its own ``trust``.
    """

    algo: str
    env_id: str
    protocol: dict[str, Any] | None
    preset: str | None
    block: dict[str, Any]
    trust: bool = False


def get_run_metadata(model: Any) -> RunMetadata | None:
    """Return the metadata of a model of this package or of SB3, or None if ``make`` did not build it."""
    # SB3's `load` applies no migrations, so its models keep the attribute names of format 1.
    is_format_1 = not isinstance(model, Capabilities) and "run_metadata" not in vars(model)
    names = ("origin", "origin_is_trusted") if is_format_1 else ("run_metadata", "is_run_metadata_trusted")
    fields, trust = map(vars(model).get, names)
    return RunMetadata(**fields | {"trust": bool(trust)}) if fields else None


def set_run_metadata(model: Any, metadata: RunMetadata, n_timesteps: int | None) -> None:
    """Store ``metadata`` in ``model`` as plain data, which SB3's ``save`` can write too.

    :param n_timesteps: The config's run length in env steps, which users read as ``model.n_timesteps``.
    """
    fields = metadata._asdict()
    model.is_run_metadata_trusted = fields.pop("trust")
    model.run_metadata, model.n_timesteps = fields, n_timesteps
