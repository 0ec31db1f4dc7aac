"""Run records and configs of format 1, which may predate a change of a default."""

from typing import Any

from sb3_paper_algos.serialization.allow_list import resolve_name
from sb3_paper_algos.settings import get_init_parameters

FORMER_DDPG_DEFAULTS = {"decay_form": "coupled", "target_statistics": "soft"}
_PIXELS = "sb3_paper_algos.RenderedPixels"


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    settings = record.setdefault("settings", {})
    if record["algo"] == "ddpg2016":
        settings |= FORMER_DDPG_DEFAULTS | settings
    pin_former_defaults(record["config"])
    for policy in ("CnnPolicy", "MultiInputPolicy"):  # only a note recorded the policy that was inferred
        if f"Its observations call for {policy}." in record.get("notes", []):
            record["config"]["policy"] = settings["policy"] = policy
    return record


def pin_former_defaults(config: dict[str, Any]) -> None:
    """A stored config lacks ``follow`` only if it was written before that keyword existed."""
    for entry in config.get("env_wrapper") or []:
        for name, keywords in entry.items():
            if name in (_PIXELS, "RenderedPixels", "sb3_paper_algos.envs.pixels.RenderedPixels"):
                keywords.setdefault("follow", False)


def pin_changed_defaults(wrapper: Any, keywords: dict[str, Any]) -> None:
    """Write a wrapper's changed default into a new config, as format 1 did.

    A study and a suite's run are looked up by their config, so it must equal the one that format 1 stored.
    """
    if (
        isinstance(wrapper, type)
        and issubclass(wrapper, resolve_name(_PIXELS))
        and "follow" in get_init_parameters(wrapper)
    ):
        keywords.setdefault("follow", get_init_parameters(wrapper)["follow"].default)
