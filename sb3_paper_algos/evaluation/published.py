"""Published scores for comparison. scores/README.md gives their sources."""

import csv
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

ABLATION_SETTINGS = ("experience_replay", "target_network")


class PublishedScore(NamedTuple):
    """A score from a publication.

    :param steps: The training length in agent steps.
    :param caveat: The reason, if any, why even a run of the reference preset is not comparable with it.
    """

    score: float
    source: str
    steps: int
    caveat: str | None = None


def normalize_task_name(name: str) -> str:
    """Return the same key for ``ALE/MsPacman-v5``, ``MsPacmanNoFrameskip-v4`` and ``ms_pacman``."""
    return re.sub(r"^ALE[/-]|(NoFrameskip|Deterministic)?-v\d+$|_", "", name).lower()


@cache
def load_score_table(name: str) -> dict[str, dict[str, float]]:
    with open(Path(__file__).with_name("scores") / f"{name}.csv", newline="") as stream:
        (_, *columns), *rows = csv.reader(stream)
    return {normalize_task_name(task): dict(zip(columns, map(float, cells), strict=True)) for task, *cells in rows}


def compute_human_normalized_score(env_id: str, score: Any) -> Any:
    """Return a percentage: 0 is random play, 100 the human score of Mnih et al. 2015. None outside its 49 games."""
    game = load_score_table("dqn2015").get(normalize_task_name(env_id))
    return None if game is None else 100 * (score - game["random"]) / (game["human"] - game["random"])


def find_published_score(algo: str, env_id: str, settings: dict[str, Any]) -> PublishedScore | None:
    def look_up_score(name: str, column: str, *details: Any) -> PublishedScore | None:
        row = load_score_table(name).get(normalize_task_name(env_id))
        return None if row is None else PublishedScore(row[column], *details)

    uses_replay, uses_target = (settings.get(name, True) for name in ABLATION_SETTINGS)
    if algo == "dqn2015" and (not (uses_replay and uses_target) or settings.get("n_timesteps") == 10_000_000):
        column = f"{'replay' if uses_replay else 'no_replay'}_{'target' if uses_target else 'no_target'}"
        caveat = "the published score is the best evaluation over three learning rates, without the frame cap"
        ablation = look_up_score(
            "dqn2015_ablation", column, "Mnih et al. 2015, Extended Data Table 3", 10_000_000, caveat
        )
        if ablation or not (uses_replay and uses_target):
            return ablation
    if algo == "dqn2015":
        return look_up_score("dqn2015", "dqn_mean", "Mnih et al. 2015, Extended Data Table 2", 50_000_000)
    if algo == "dqn2013":
        return look_up_score("dqn2013", "dqn", "Mnih et al. 2013, Table 1", 10_000_000)
    if algo == "mfec" and settings.get("embedding") != "vae":
        return look_up_score("mfec", "mfec", "Pritzel et al. 2017, Table 3", 2_500_000)
    if algo == "gorila":
        caveat = "the published score is for a wall-clock budget, not a step count, and its settings are incomplete"
        return look_up_score("gorila", "gorila_noop_starts", "Nair et al. 2015", 500_000_000, caveat)
    if algo == "a3c":
        column = "a3c_lstm_4days" if settings.get("policy_kwargs.lstm_units") else "a3c_ff_1day"
        caveat = "the published score is from human starts, for a wall-clock budget, not a step count"
        return look_up_score("a3c", column, "Mnih et al. 2016", 80_000_000, caveat)
    if algo == "ddpg2016" and settings.get("target_networks", True) and settings.get("policy") != "CnnPolicy":
        caveat = "the published score is the best evaluation, on the v1 task, without batch norm"
        return look_up_score("ddpg2016", "ddpg", "Fujimoto et al. 2018, Table 1", 1_000_000, caveat)
    return None
