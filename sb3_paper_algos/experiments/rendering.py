"""Rendering a model's episodes."""

import os
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from gymnasium.wrappers import HumanRendering

from sb3_paper_algos.envs import registration
from sb3_paper_algos.envs.camera import enable_tracking_camera, select_gl_backend
from sb3_paper_algos.envs.pixels import RenderedPixels
from sb3_paper_algos.envs.vec_env import get_env_attribute
from sb3_paper_algos.errors import InputError
from sb3_paper_algos.evaluation.protocol import Score, build_evaluation_env, run_episodes
from sb3_paper_algos.presets.kwargs_resolution import resolve_class_entries
from sb3_paper_algos.presets.run_config import RunConfig


def render_episodes(model: Any, run_config: RunConfig, episodes: int, seed: int, video: Path | None) -> Score:
    """Run ``episodes`` under the evaluation protocol, rendered to the file ``video`` or, if None, to a window."""
    wrappers = run_config.config.get("env_wrapper") or []
    # An env has one render mode. Pixel observations need "rgb_array", so `HumanRendering` provides their window.
    renders_arrays = video or any(
        wrapper is RenderedPixels for wrapper, _ in resolve_class_entries(wrappers, run_config.trust)
    )
    if renders_arrays and registration.is_mujoco(registration.find_env_spec(run_config.env_id)):
        os.environ["MUJOCO_GL"] = select_gl_backend()
    if renders_arrays and not video:
        os.environ["SDL_FRAMEBUFFER_ACCELERATION"] = "0"  # the window's own GL context would conflict with MuJoCo's
        run_config = run_config.with_overrides({"env_wrapper": [*wrappers, HumanRendering]})
    with ExitStack() as cleanup:
        env = cleanup.enter_context(
            closing(build_evaluation_env(run_config, "rgb_array" if renders_arrays else "human"))
        )
        if env.has_attr("mujoco_renderer"):
            enable_tracking_camera(env.get_attr("unwrapped")[0])
        if video is None:
            return run_episodes(model, env, episodes, run_config.protocol, seed)
        if "rgb_array" not in env.metadata.get("render_modes", []):
            raise InputError(f"{run_config.env_id} has no render mode 'rgb_array', which --video requires")
        import imageio.v2 as imageio

        fps: Any = env.metadata.get("render_fps", 30)
        if env.has_attr("ale"):
            fps = 60 / get_env_attribute(env, "frame_skip", 4)
        video.parent.mkdir(parents=True, exist_ok=True)
        writer_kwargs = (
            {"duration": 1000 / fps, "loop": 0} if video.suffix == ".gif" else {"fps": fps, "macro_block_size": 2}
        )
        writer = cleanup.enter_context(imageio.get_writer(video, **writer_kwargs))
        return run_episodes(model, env, episodes, run_config.protocol, seed, lambda: writer.append_data(env.render()))
