"""Films one episode."""

import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from alf_ddp.algorithms import Algorithm
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.environments.agents.adapter import GameAdapter
from alf_ddp.environments.backends.atari import atari_settings
from alf_ddp.environments.backends.emulators import Emulator
from alf_ddp.environments.backends.memory import State
from alf_ddp.environments.loaders import Env, find_spec
from alf_ddp.environments.recipe import is_native_atari
from alf_ddp.environments.wrappers import TransparentWrapper
from alf_ddp.errors import InputError, describe, import_extra, missing_extra
from alf_ddp.storage.outputs import output_file
from alf_ddp.training.reporting.evaluation import evaluation_seed, play_episodes

# By suffix: the codec, and its kind of pixel.
_CODECS = {".mp4": ("h264", "yuv420p"), ".webm": ("vp8", "yuv420p"), ".gif": ("gif", "rgb8")}
SUFFIXES = tuple(_CODECS)


class _Film:
    """Encodes frames as they come, so that a long episode takes no memory."""

    def __init__(self, file: Path, suffix: str) -> None:
        self._av = import_extra("av", "A video", "video")
        self._container = self._av.open(str(file.resolve()), "w", format=suffix[1:])
        self._codec, self._pixels = _CODECS[suffix]
        self._stream: Any = None

    def add(self, image: NDArray[np.uint8], frames_per_second: float) -> None:
        """`image` is `[H, W, 3]`."""
        if self._stream is None:
            rate = max(1, round(frames_per_second))
            options = {"crf": "20", "b": "2M"}
            self._stream = self._container.add_stream(self._codec, rate, options=options)
            # The codecs take even sizes only.
            self._stream.height, self._stream.width = (n + n % 2 for n in image.shape[:2])
            self._stream.pix_fmt = self._pixels
        frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        if self._stream is not None:
            self._container.mux(self._stream.encode())
        self._container.close()


class _Camera(TransparentWrapper):
    """Films what the policy acts on: the picture before each step."""

    def __init__(self, env: Env, film: _Film) -> None:
        super().__init__(env, _alf_ddp_film=film)

    def step(self, action: Any) -> Any:
        _take_picture(self.env, self._alf_ddp_film)
        return self.env.step(action)


class _GameCamera(TransparentWrapper):
    """Films every position of the first game: also the opponent's moves, and the final one."""

    def __init__(self, env: Env, film: _Film) -> None:
        super().__init__(env)
        self.watcher = lambda: _take_picture(env, film)  # which goes to the adapter

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if result[2]:
            self.watcher = None  # type: ignore[assignment]
        return result


def _with_camera(film: _Film, env: Env) -> Env:
    return (_GameCamera if isinstance(env.unwrapped, GameAdapter) else _Camera)(env, film)


def _take_picture(env: Env, film: _Film) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # each graphics library that is tried has its say
            image: Any = env.render()
        if np.ndim(image) != 3:
            raise ValueError("render() gave no picture")
    except gymnasium.error.DependencyNotInstalled as error:
        raise missing_extra("A video", "video") from error
    except Exception as error:
        raise _cannot_draw(error) from error
    film.add(np.asarray(image, np.uint8), env.metadata.get("render_fps") or 30)


def record_episode(
    algorithm: Algorithm,
    recipe: EnvironmentRecipe,
    state: State,
    seed: int,
    greedy: bool,
    path: Path,
) -> None:
    if recipe.batched:
        raise InputError("A batched environment cannot be filmed here. Leave out --video.")
    for name in ("SDL_AUDIODRIVER", "SDL_VIDEODRIVER"):  # pygame would look for a screen and sound
        os.environ.setdefault(name, "dummy")
    with output_file(path, _CODECS) as partial, ExitStack() as stack:
        film = stack.enter_context(closing(_Film(partial, path.suffix.lower())))
        if is_native_atari(recipe):
            watch = _atari_watcher(recipe, evaluation_seed(seed), film)
            play_episodes(algorithm, recipe, state, seed, 1, greedy, go_on=watch)
            return
        recipe = replace(
            recipe,
            env_kwargs={**recipe.env_kwargs, "render_mode": "rgb_array"},
            wrappers=(lambda env: _with_camera(film, env), *recipe.wrappers),
            slots_per_process=0,
        )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=".*render_mode")  # the error follows
                play_episodes(algorithm, recipe, state, seed, 1, greedy)
        except TypeError as error:
            if "render_mode" not in str(error):
                raise
            raise _cannot_draw(error) from error


def _atari_watcher(recipe: EnvironmentRecipe, seed: int, film: _Film) -> Callable[[Tensor], bool]:
    """The slots show only grey frames, and may be in other processes. So a twin plays along."""
    spec = find_spec(recipe.env_name or "")
    settings = atari_settings(spec, recipe.env_kwargs)
    twin = Emulator(spec.kwargs["game"], settings, seed, slot=0)
    twin.reset(screen := np.zeros(twin.shape, np.uint8))

    def watch(action: Tensor) -> bool:
        twin.step(int(action[0]), screen)
        film.add(twin.picture(), 60 / settings.frameskip)
        return True

    return watch


def _cannot_draw(error: Exception) -> InputError:
    return InputError(
        f"The environment cannot be drawn ({describe(error).splitlines()[0]}). A video needs an "
        "environment that supports render_mode='rgb_array'. For MuJoCo without a screen, set "
        "MUJOCO_GL to egl or osmesa."
    )
