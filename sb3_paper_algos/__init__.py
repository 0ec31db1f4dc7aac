"""The agents of the classic deep RL papers, as Stable-Baselines3 classes."""

from importlib import import_module
from typing import Any

import gymnasium

__version__ = "0.1.0"

# Imported lazily, so that the CLI starts without loading torch. Configs and saved files also refer to these names.
_EXPORTS = {
    "algorithms.asynchronous.a3c": ["A3C"],
    "algorithms.asynchronous.value_methods": ["AsyncNStepQ", "AsyncQ", "AsyncSarsa"],
    "algorithms.ddpg.ddpg": ["DDPG2016"],
    "algorithms.dqn.dqn": ["DQN2013", "DQN2015", "DoubleDQN"],
    "algorithms.dsr.dsr": ["DSR"],
    "algorithms.gorila.gorila": ["Gorila"],
    "algorithms.mfec.mfec": ["MFEC"],
    "callbacks.checkpointer": ["Checkpointer"],
    "callbacks.dsr_experiments": ["RewardChange", "Subgoals"],
    "envs.atari": ["Atari2013", "EpisodicControlAtari", "NatureAtari"],
    "envs.pixels": ["RenderedPixels"],
    "errors": ["DivergenceError", "InputError", "Interrupted", "WorkerError"],
    "evaluation.protocol": ["Score", "evaluate"],
    "exploration.noise": ["OUNoise"],
    "networks.torsos": ["DDPGPixelTorso", "NatureTorso", "Torso2013"],
    "optim.optimizers": ["AdaGrad", "Adam", "RMSProp"],
    "presets.factory": ["make", "make_env"],
    "presets.registry": ["register_preset"],
    "replay.buffer": ["Replay"],
    "rl_zoo": ["register_with_rl_zoo"],
    "tuning.tune": ["tune"],
}
_MODULE_BY_EXPORT = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_BY_EXPORT)

for _layout, _max_episode_steps in {"small": 50, "medium": 100, "rooms": 200}.items():
    gymnasium.register(
        f"PaperMaze-{_layout.title()}-v0",
        f"{__name__}.envs.maze:Maze",
        max_episode_steps=_max_episode_steps,
        kwargs={"layout": _layout},
    )


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_EXPORT[name]}"), name)


def __dir__() -> list[str]:
    return __all__
