"""The Atari preprocessing of each paper, as a single Gymnasium wrapper."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from ale_py.env import AtariEnv
from gymnasium.utils import RecordConstructorArgs
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor

from sb3_paper_algos.envs.atari_frames import FramePreprocessor, check_array_fields
from sb3_paper_algos.errors import InputError, SettingError
from sb3_paper_algos.settings import NonNegativeInt, PositiveInt, UnitFloat, checked
from sb3_paper_algos.stateful import Stateful

NOOP = 0
EVALUATION_FRAMES = 18_000  # five minutes (Mnih et al. 2015, Methods)
TRAINING_FRAMES = 1_728_000  # the frame limit of Xitari, DeepMind's emulator
XITARI_PONG_ACTIONS = [0, 2, 3]  # NOOP, RIGHT, LEFT among ale-py's six


class NatureAtari(gym.Wrapper, RecordConstructorArgs, Stateful):
    """The Atari preprocessing of Mnih et al. 2015, following DeepMind's released code.

    Any ALE id is accepted, because the wrapper disables the emulator's frame skip and sticky actions. Observations are
    uint8 arrays of shape (stack_size, height, width), oldest frame first, zero-padded at the start of an episode. A
    ``Monitor`` below the wrapper records full games with unclipped scores; one is added if ``env`` has none.

    :param env: An ALE env with discrete actions, no sound observations and no other observation preprocessing.
    :param training: False selects evaluation mode: full games, unclipped rewards and a limit of 18,000 frames.
    :param frame_skip: Number of emulator frames for which each action is repeated.
    :param stack_size: Number of preprocessed frames in an observation.
    :param screen_size: Size in pixels that the screen is downsampled to, as a side length or (height, width).
    :param crop_top: First row, in pixels, of a square crop of the downsampled screen. None disables cropping.
    :param max_pool: Whether to take the pixel-wise maximum of the last two screens.
    :param noop_max: An episode starts with 1 to ``noop_max`` no-op emulator frames. 0 disables no-op starts.
    :param terminal_on_life_loss: Whether a lost life terminates the episode, but not the game. Training mode only.
    :param clip_reward: Whether to clip each step's reward to [-1, 1]. Training mode only.
    :param max_frames: Number of emulator frames after which a game is truncated. None means 1,728,000 in training mode
        and 18,000 in evaluation mode.
    :param sticky_actions: Probability per emulator frame of repeating the previous action. The papers use 0.
    :param three_action_pong: Whether Pong has the three actions of DeepMind's emulator instead of ALE's six.
    :param blank_background: Whether to replace each pixel by its absolute difference from the frame's most frequent
        gray level. The papers do not; it reduces the updates needed to detect small objects on a bright background.
    :raises InputError: If ``env`` is unsupported or a setting is invalid.
    """

    saved_fields: ClassVar = {
        "frame_stack": "_frame_stack",
        "screens": "_preprocessor",
        "held_action": "_held_action",
        "lives": "_lives",
        "is_between_lives": "_is_life_lost",
        # Settings, which a callback may change.
        "frame_skip": "frame_skip",
        "noop_max": "noop_max",
        "terminal_on_life_loss": "terminal_on_life_loss",
        "clip_reward": "clip_reward",
        "sticky_actions": "sticky_actions",
        "blank_background": "blank_background",
    }
    transient_attributes = ("ale", "_actions", "max_frames", "stack_size")

    @checked
    def __init__(
        self,
        env: gym.Env,
        training: bool = True,
        frame_skip: PositiveInt = 4,
        stack_size: PositiveInt = 4,
        screen_size: PositiveInt | tuple[PositiveInt, PositiveInt] = 84,
        crop_top: NonNegativeInt | None = None,
        max_pool: bool = True,
        noop_max: NonNegativeInt = 30,
        terminal_on_life_loss: bool = True,
        clip_reward: bool = True,
        max_frames: PositiveInt | None = None,
        sticky_actions: UnitFloat = 0.0,
        three_action_pong: bool = False,
        blank_background: bool = False,
    ) -> None:
        if max_frames is not None and max_frames <= noop_max:
            raise SettingError(f"{max_frames=} is invalid with {noop_max=}; expected max_frames > noop_max")
        RecordConstructorArgs.__init__(
            self,
            training=training,
            frame_skip=frame_skip,
            stack_size=stack_size,
            screen_size=screen_size,
            crop_top=crop_top,
            max_pool=max_pool,
            noop_max=noop_max,
            terminal_on_life_loss=terminal_on_life_loss,
            clip_reward=clip_reward,
            max_frames=max_frames,
            sticky_actions=sticky_actions,
            three_action_pong=three_action_pong,
            blank_background=blank_background,
        )
        self.max_frames = max_frames or (TRAINING_FRAMES if training else EVALUATION_FRAMES)
        atari = _configure_ale(env, self.max_frames)
        super().__init__(env if is_wrapped(env, Monitor) else Monitor(env))
        self.ale = atari.ale
        self.frame_skip = frame_skip
        self.stack_size = stack_size
        self.noop_max = noop_max
        self.terminal_on_life_loss = training and terminal_on_life_loss
        self.clip_reward = training and clip_reward
        self.sticky_actions = sticky_actions
        self.blank_background = blank_background

        height, width = (screen_size, screen_size) if isinstance(screen_size, int) else screen_size
        if crop_top is not None and crop_top + width > height:
            raise SettingError(f"{crop_top=} is invalid with {screen_size=}; expected crop_top + width <= height")
        crop = slice(None) if crop_top is None else slice(crop_top, crop_top + width)
        self._preprocessor = FramePreprocessor(
            self.ale.getScreenDims(), (height, width), crop, screen_count=2 if max_pool else 1
        )
        self._frame_stack = np.zeros((stack_size, *self._preprocessor.shape), np.uint8)
        self.observation_space = gym.spaces.Box(0, 255, self._frame_stack.shape, np.uint8)

        self._actions = list(range(len(atari.get_action_meanings())))
        if three_action_pong and atari._game == "pong":
            self._actions = XITARI_PONG_ACTIONS
        self.action_space = gym.spaces.Discrete(len(self._actions))
        self._held_action = NOOP
        self._lives = 0
        self._is_life_lost = False

    def validate_state(self, state: Any) -> None:
        """Check a stored state without changing the wrapper.

        :param state: A state returned by ``capture_state``.
        :raises InputError: If the field names, array shapes or dtypes differ from this wrapper's.
        """
        super().validate_state(state)
        check_array_fields(self, state)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"ale": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickling constructs a new ALE env from its arguments, so the emulator is configured again."""
        vars(self).update(state, _is_life_lost=False)
        self.ale = _configure_ale(self.env, self.max_frames).ale

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Repeat ``action`` for ``frame_skip`` emulator frames, or until the episode ends.

        :param action: An index in ``action_space``.
        :return: The observation of shape (stack_size, height, width), the summed and optionally clipped reward,
            ``terminated``, ``truncated`` and the last frame's info.
        """
        selected_action, total_reward = self._actions[action], 0.0
        self._is_life_lost = False
        for _ in range(self.frame_skip):
            if not self.sticky_actions or self.np_random.random() >= self.sticky_actions:
                self._held_action = selected_action
            _, reward, terminated, truncated, info = self.env.step(self._held_action)
            self._preprocessor.read_screen(self.ale)
            total_reward += reward  # type: ignore[operator]
            lost_life, self._lives = info["lives"] < self._lives, info["lives"]
            if lost_life and self.terminal_on_life_loss:
                self._is_life_lost, terminated = not (terminated or truncated), True
            if terminated or truncated:
                break
        return (
            self._get_observation(),
            max(-1.0, min(1.0, total_reward)) if self.clip_reward else total_reward,
            terminated,
            truncated,
            info,
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode. After a lost life the game continues, unless ``seed`` is given.

        :param seed: Seed of the env's random generator; None continues its stream.
        :param options: Passed to the wrapped env's ``reset``.
        :return: The observation of shape (stack_size, height, width) and the last frame's info.
        """
        # DeepMind's code runs one more no-op frame after a lost life than at the start of a game.
        info = self._run_noop_start(extra_frames=1) if self._is_life_lost and seed is None else None
        while info is None:
            _, info = self.env.reset(seed=seed, options=options)
            self._preprocessor.read_screen(self.ale)
            self._preprocessor.read_screen(self.ale)
            if self.noop_max:
                info, seed = self._run_noop_start(extra_frames=0), None
        self._lives, self._is_life_lost, self._held_action = info["lives"], False, NOOP
        self._frame_stack[:] = 0
        return self._get_observation(), info

    def _run_noop_start(self, extra_frames: int) -> dict[str, Any] | None:
        """Run a random number of no-op frames. Return the last info, or None if the game ended."""
        for _ in range(extra_frames + (self.np_random.integers(self.noop_max) + 1 if self.noop_max else 0)):
            _, _, terminated, truncated, info = self.env.step(NOOP)
            self._preprocessor.read_screen(self.ale)
            if terminated or truncated:
                return None
        return info

    def _get_observation(self) -> np.ndarray:
        self._frame_stack[:-1] = self._frame_stack[1:]
        frame = self._preprocessor.compute_frame()
        if self.blank_background:
            frame = np.abs(frame - np.bincount(frame.ravel()).argmax().astype(np.int16))
        self._frame_stack[-1] = frame
        return self._frame_stack.copy()


class Atari2013(NatureAtari):
    """The Atari preprocessing of Mnih et al. 2013: downsampling to 110x84, a square crop and no max pooling.

    The paper mentions neither no-op starts nor life loss, and does not give the position of the crop. With the
    defaults, observations are uint8 arrays of shape (4, 84, 84).

    :param env: An ALE env with discrete actions, no sound observations and no other observation preprocessing.
    :param training: False selects evaluation mode: full games, unclipped rewards and a limit of 18,000 frames.
    :param frame_skip: Number of emulator frames for which each action is repeated. None applies the paper's rule: 4,
        but 3 in Space Invaders, whose shots flicker.
    :param screen_size: Size in pixels that the screen is downsampled to, as a side length or (height, width).
    :param crop_top: First row, in pixels, of a square crop of the downsampled screen. None disables cropping.
    :param max_pool: Whether to take the pixel-wise maximum of the last two screens.
    :param noop_max: An episode starts with 1 to ``noop_max`` no-op emulator frames. 0 disables no-op starts.
    :param terminal_on_life_loss: Whether a lost life terminates the episode, but not the game. Training mode only.
    :param settings: Other keywords of :class:`NatureAtari`.
    :raises InputError: If ``env`` is unsupported or a setting is invalid.
    """

    @checked
    def __init__(
        self,
        env: gym.Env,
        training: bool = True,
        *,
        frame_skip: PositiveInt | None = None,
        screen_size: PositiveInt | tuple[PositiveInt, PositiveInt] = (110, 84),
        crop_top: NonNegativeInt | None = 18,
        max_pool: bool = False,
        noop_max: NonNegativeInt = 0,
        terminal_on_life_loss: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(
            env,
            training,
            frame_skip=frame_skip or (3 if getattr(env.unwrapped, "_game", None) == "space_invaders" else 4),
            screen_size=screen_size,
            crop_top=crop_top,
            max_pool=max_pool,
            noop_max=noop_max,
            terminal_on_life_loss=terminal_on_life_loss,
            **settings,
        )


class EpisodicControlAtari(NatureAtari):
    """The Atari preprocessing of Blundell et al. 2016: DQN's frames without stacking, reward clipping or life loss.

    With the defaults, observations are uint8 arrays of shape (1, 84, 84).

    :param env: An ALE env with discrete actions, no sound observations and no other observation preprocessing.
    :param training: False selects evaluation mode: full games, unclipped rewards and a limit of 18,000 frames.
    :param stack_size: Number of preprocessed frames in an observation.
    :param terminal_on_life_loss: Whether a lost life terminates the episode, but not the game. Training mode only.
    :param clip_reward: Whether to clip each step's reward to [-1, 1]. Training mode only.
    :param settings: Other keywords of :class:`NatureAtari`.
    :raises InputError: If ``env`` is unsupported or a setting is invalid.
    """

    @checked
    def __init__(
        self,
        env: gym.Env,
        training: bool = True,
        *,
        stack_size: PositiveInt = 1,
        terminal_on_life_loss: bool = False,
        clip_reward: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(
            env,
            training,
            stack_size=stack_size,
            terminal_on_life_loss=terminal_on_life_loss,
            clip_reward=clip_reward,
            **settings,
        )


def _configure_ale(env: gym.Env, max_frames: int) -> AtariEnv:
    """Configure the ALE env below ``env``: one frame per step, no sticky actions and no RGB observations."""
    atari = env.unwrapped
    if not isinstance(atari, AtariEnv) or atari.continuous or atari.sound_obs:
        raise InputError(f"Atari preprocessing needs an ALE game with discrete actions and no sound, not {atari}")
    for preprocessing in (NatureAtari, MaxAndSkipEnv, gym.ObservationWrapper, gym.wrappers.AtariPreprocessing):
        if is_wrapped(env, preprocessing):
            raise InputError(f"Atari preprocessing reads the emulator directly, but {env} is already preprocessed")
    atari._frameskip, atari._obs_type = 1, "ram"
    atari.observation_space = gym.spaces.Box(0, 255, (atari.ale.getRAMSize(),), np.uint8)
    # The wrapper samples sticky actions, because a saved ALE state omits the previous action.
    atari.ale.setFloat("repeat_action_probability", 0.0)
    atari.ale.setInt("max_num_frames_per_episode", max_frames)
    atari.load_game()  # ALE reads its settings when it loads the ROM
    return atari
