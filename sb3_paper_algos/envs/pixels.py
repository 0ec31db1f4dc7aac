"""The pixel observations of Lillicrap et al. 2016."""

import weakref
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from sb3_paper_algos.envs.camera import Camera, get_tracking_camera_id
from sb3_paper_algos.errors import InputError
from sb3_paper_algos.settings import PositiveInt, checked
from sb3_paper_algos.stateful import Stateful


class RenderedPixels(gym.Wrapper, RecordConstructorArgs, Stateful):
    """Replaces observations by renderings: each action is repeated, and the env is rendered after every repeat.

    Observations are uint8 arrays of shape (3 * action_repeat, screen_size, screen_size), oldest RGB image first. At a
    reset, or if the episode ends before the last repeat, the last image pads the remaining channels.

    :param env: A MuJoCo env, or any env that supports the "rgb_array" render mode.
    :param action_repeat: Number of steps of ``env`` for which each action is repeated.
    :param screen_size: Side length of the square images in pixels.
    :param follow: Whether a MuJoCo camera tracks the body, unless ``env`` was created with explicit camera settings.
        False keeps Gymnasium's default camera.
    :raises InputError: If ``env`` cannot render to an array, or MuJoCo has no working OpenGL backend.
    """

    stack_size = 1  # consecutive observations share no frames
    transient_attributes = ("action_repeat", "screen_size", "_camera")  # the wrapped env holds all the state

    @checked
    def __init__(
        self, env: gym.Env, action_repeat: PositiveInt = 3, screen_size: PositiveInt = 64, follow: bool = True
    ) -> None:
        RecordConstructorArgs.__init__(self, action_repeat=action_repeat, screen_size=screen_size, follow=follow)
        super().__init__(env)
        self.action_repeat, self.screen_size = action_repeat, screen_size
        self._camera = None
        if renderer := getattr(env.unwrapped, "mujoco_renderer", None):
            camera_id = get_tracking_camera_id(env.unwrapped) if follow else renderer.camera_id
            self._camera = Camera(env.unwrapped, screen_size, camera_id)
            weakref.finalize(self, self._camera.close).atexit = False  # EGL is already terminated at exit
        elif "rgb_array" in env.metadata.get("render_modes", []) and env.render_mode in (None, "rgb_array"):
            env.unwrapped.render_mode = "rgb_array"
        else:
            raise InputError(f"pixel observations need an env that renders to an array, and {env.unwrapped} does not")
        self.observation_space = gym.spaces.Box(0, 255, (3 * action_repeat, screen_size, screen_size), np.uint8)
        if "render_fps" in env.metadata:
            self.metadata = env.metadata | {"render_fps": env.metadata["render_fps"] / action_repeat}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Reset the wrapped env and render it once.

        :param seed: Seed of the env's random generator; None continues its stream.
        :param options: Passed to the wrapped env's ``reset``.
        :return: The observation, in which that image occurs ``action_repeat`` times, and the info dict.
        """
        _, info = self.env.reset(seed=seed, options=options)
        return self._stack_images([self._render_channels()]), info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Repeat ``action`` for ``action_repeat`` steps, or until the episode ends.

        :param action: An action of the wrapped env.
        :return: The observation of shape (3 * action_repeat, screen_size, screen_size), the summed reward,
            ``terminated``, ``truncated`` and the last step's info.
        """
        images, total_reward = [], 0.0
        for _ in range(self.action_repeat):
            _, reward, terminated, truncated, info = self.env.step(action)
            total_reward += float(reward)
            images.append(self._render_channels())
            if terminated or truncated:
                break
        return self._stack_images(images), total_reward, terminated, truncated, info

    def _render_channels(self) -> np.ndarray:
        if self._camera is not None:
            return self._camera.render().transpose(2, 0, 1).copy()
        from PIL import Image

        image: Any = self.env.render()
        resized = Image.fromarray(image).resize((self.screen_size,) * 2, Image.Resampling.BOX)
        return np.asarray(resized).transpose(2, 0, 1)

    def _stack_images(self, images: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(images + images[-1:] * (self.action_repeat - len(images)))

    def close(self) -> None:
        """Free the OpenGL resources and close the wrapped env."""
        if self._camera is not None:
            self._camera.close()
        super().close()
