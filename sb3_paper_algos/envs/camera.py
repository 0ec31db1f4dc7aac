"""Camera selection and low-resolution offscreen rendering for MuJoCo envs."""

import os
import subprocess
import sys
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from sb3_paper_algos.errors import InputError

_GL_PROBE_SCRIPT = """
import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 50)
"""


@cache
def select_gl_backend() -> str:
    """Return ``MUJOCO_GL`` if it is set, otherwise the first working OpenGL backend of MuJoCo.

    Each backend is probed in a child process, because a failed attempt binds PyOpenGL to that backend permanently.

    :raises InputError: If no candidate works.
    """
    platform_backends = {"linux": ["egl", "osmesa", "glfw"], "darwin": ["cgl"]}.get(sys.platform, ["glfw"])
    candidates = [os.environ["MUJOCO_GL"].lower()] if os.environ.get("MUJOCO_GL") else platform_backends
    for backend in candidates:
        probe = subprocess.run(
            [sys.executable, "-c", _GL_PROBE_SCRIPT], env=os.environ | {"MUJOCO_GL": backend}, capture_output=True
        )
        if probe.returncode == 0:
            return backend
    raise InputError(
        f"MuJoCo cannot render: no working OpenGL (tried {', '.join(candidates)}). On Debian or Ubuntu, run "
        "`apt-get install libegl1 libgl1-mesa-dri`, or `apt-get install libosmesa6`"
    )


def get_tracking_camera_id(env: Any) -> int:
    """Return the id of the camera that tracks the body, unless the env was created with explicit camera settings.

    The id -1 is MuJoCo's free camera, the default in Gymnasium 1.4. It is static, so a moving agent leaves the image.
    """
    camera_kwargs = env.spec is not None and env.spec.kwargs.keys() & {
        "camera_id",
        "camera_name",
        "default_camera_config",
    }
    camera_names = [env.model.camera(index).name for index in range(env.model.ncam)]
    if camera_kwargs or env.mujoco_renderer.camera_id >= 0 or "track" not in camera_names:
        return env.mujoco_renderer.camera_id
    return camera_names.index("track")


def enable_tracking_camera(env: Any) -> None:
    """Make the env's own renderer use the camera of ``get_tracking_camera_id``, also in ``human`` render mode."""
    import mujoco

    renderer = env.mujoco_renderer
    renderer.camera_id = get_tracking_camera_id(env)
    if renderer.camera_id >= 0:
        view = {"type": mujoco.mjtCamera.mjCAMERA_FIXED, "fixedcamid": renderer.camera_id}
        renderer.default_cam_config = (renderer.default_cam_config or {}) | view


class Camera:
    """An offscreen renderer for one MuJoCo camera. Shadows and reflections are disabled, as they dominate the cost."""

    def __init__(self, env: Any, image_size: int, camera_id: int) -> None:
        import mujoco

        self._mujoco, self._model, self._data = mujoco, env.model, env.data
        self._gl = import_module(f"mujoco.{select_gl_backend()}").GLContext(image_size, image_size)
        self._gl.make_current()
        visual = env.model.vis
        visual.global_.offwidth = max(visual.global_.offwidth, image_size)
        visual.global_.offheight = max(visual.global_.offheight, image_size)
        visual.quality.offsamples, visual.quality.numslices, visual.quality.numstacks = 0, 12, 8
        self._context = mujoco.MjrContext(env.model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._scene, self._options = mujoco.MjvScene(env.model, maxgeom=1000), mujoco.MjvOption()
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self._scene.flags[flag] = False
        self._viewport = mujoco.MjrRect(0, 0, image_size, image_size)
        self._image = np.zeros((image_size, image_size, 3), np.uint8)

        self._view = mujoco.MjvCamera()
        mujoco.mjv_defaultFreeCamera(env.model, self._view)
        for name, value in (env.mujoco_renderer.default_cam_config or {}).items():
            setattr(self._view, name, value)
        if camera_id >= 0:
            self._view.type, self._view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, camera_id

    def render(self) -> np.ndarray:
        """Return an RGB image of shape (image_size, image_size, 3), in an array that the next call overwrites."""
        mujoco = self._mujoco
        self._gl.make_current()
        all_categories = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self._model, self._data, self._options, None, self._view, all_categories, self._scene)
        mujoco.mjr_render(self._viewport, self._scene, self._context)
        mujoco.mjr_readPixels(self._image, None, self._viewport, self._context)
        return self._image[::-1]  # OpenGL stores the bottom row first

    def close(self) -> None:
        """Free the OpenGL resources. In another GL context, ``free()`` would delete that context's objects."""
        if self._gl is not None:
            self._gl.make_current()
            self._context.free()
            self._gl.free()
            self._gl = None
