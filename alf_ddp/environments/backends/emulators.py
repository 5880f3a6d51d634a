"""Atari emulators that return one downscaled frame per step, and whose state can be saved.

They behave like ale-py's vector environment. That class cannot serve here, because it gives no
access to the state of its emulators.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import ale_py
import numpy as np
from ale_py import Action, ALEInterface, ALEState, LoggerMode, roms
from gymnasium import spaces
from numpy.typing import NDArray

from alf_ddp.common.randomness import derive_seed
from alf_ddp.common.validation import Count, Fraction, check_fields, integers
from alf_ddp.environments.backends.interface import Episode, Transition

Screens = NDArray[np.uint8]

_Size = Annotated[int, integers(1, 1000)]

_CACHED = 4  # the number of screens to downscale at once, few enough to stay in the CPU's cache


@dataclass(frozen=True, kw_only=True)
class AtariSettings:
    """The options of an Atari game, with the names and defaults of ale-py's vector environment.

    Attributes:
        max_episode_steps: a time limit in steps. If given, it overrides
            `max_num_frames_per_episode`.
    """

    repeat_action_probability: Fraction = 0.0
    full_action_space: bool = False
    max_num_frames_per_episode: Count = 108_000
    max_episode_steps: Count | None = None
    frameskip: _Size = 4
    img_height: _Size = 84
    img_width: _Size = 84
    maxpool: bool = True
    noop_max: Annotated[int, integers(0, 1000)] = 30
    stack_num: _Size = 4
    use_fire_reset: bool = True

    def __post_init__(self) -> None:
        check_fields(self, AtariSettings, owner="")
        if self.max_episode_steps is not None:
            frames = self.max_episode_steps * self.frameskip
            object.__setattr__(self, "max_num_frames_per_episode", frames)


class Emulator:
    """One Atari emulator.

    This class draws the no-ops and sticky actions itself, because ALE does not save its last
    action.
    """

    def __init__(self, game: str, settings: AtariSettings, seed: int, slot: int) -> None:
        seed = derive_seed(seed, "atari", slot, bits=31)
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self._ale = ale = ALEInterface()
        ale.setInt("random_seed", seed)
        ale.setFloat("repeat_action_probability", 0)
        ale.loadROM(str(roms.get_rom_path(game)))
        minimal = ale.getMinimalActionSet()
        self.actions = ale.getLegalActionSet() if settings.full_action_space else minimal
        self.shape = ale.getScreenDims()
        self._settings, self._fires = settings, settings.use_fire_reset and Action.FIRE in minimal
        self._show = ale.getScreenGrayscale
        self._earlier = np.zeros(self.shape, np.uint8)
        self.random = np.random.default_rng(seed)
        self.score, self.length, self._held = 0.0, 0, Action.NOOP

    def reset(self, screen: Screens) -> None:
        self._ale.reset_game()
        self.score, self.length, self._held = 0.0, 0, Action.NOOP
        waits = int(self.random.random() * self._settings.noop_max)
        for frame in range(max(waits, self._fires)):
            self._press(Action.FIRE if self._fires and not frame else Action.NOOP)
            if self._ale.game_over():
                self._ale.reset_game()
        self._show(screen)

    def step(self, action: int, screen: Screens) -> tuple[float, bool, bool]:
        """Repeats `action` for `frameskip` frames. Returns the reward, terminated and truncated.

        The new frame is written into `screen`. With `maxpool`, it is the pixel-wise maximum of the
        last two frames.
        """
        settings, reward, pools = self._settings, 0.0, False
        left = settings.max_num_frames_per_episode - self.length * settings.frameskip
        for frames_to_come in reversed(range(max(min(settings.frameskip, left), 1))):
            reward += self._press(self.actions[action])
            if is_over := self._ale.game_over():
                break
            if frames_to_come == 1 and settings.maxpool:
                self._show(self._earlier)
                pools = True
        self._show(screen)
        if pools:
            np.maximum(screen, self._earlier, out=screen)
        self.score, self.length = self.score + reward, self.length + 1
        return reward, is_over, left <= settings.frameskip

    def picture(self) -> Screens:
        """Returns the screen in colour, `[height, width, 3]`."""
        return self._ale.getScreenRGB()

    def state_dict(self) -> dict[str, Any]:
        machine = self._ale.cloneState(include_rng=True).serialize()
        return {
            "version": ale_py.__version__,
            "machine": np.frombuffer(machine, np.uint8),
            "random": self.random.bit_generator.state,
            "game": [self.score, self.length, self._held.value],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ale.restoreState(ALEState(state["machine"].tobytes()))
        self.random.bit_generator.state = state["random"]
        self.score, self.length, held = state["game"]
        self._held = Action(held)

    def _press(self, action: Action) -> float:
        stickiness = self._settings.repeat_action_probability
        if not stickiness or self.random.random() >= stickiness:
            self._held = action
        return self._ale.act(self._held)


class Emulators:
    """Slots whose observations are `[B, height, width]`."""

    frame_stack = 1

    def __init__(self, game: str, settings: AtariSettings, seed: int, slots: range) -> None:
        self._seed, self._slots = seed, slots
        self._emulators = [Emulator(game, settings, seed, slot) for slot in slots]
        shape, size = self._emulators[0].shape, (settings.img_height, settings.img_width)
        self._screens = np.zeros((len(slots), *shape), np.uint8)
        self._frames = _Shrinker(shape, size)
        self.observation_space: Any = spaces.Box(0, 255, size, np.uint8)
        self.action_space: Any = spaces.Discrete(len(self._emulators[0].actions))

    def reset(self) -> Any:
        for emulator, screen in zip(self._emulators, self._screens, strict=True):
            emulator.reset(screen)
        return self._frames(self._screens)

    def step(self, actions: NDArray[Any]) -> Transition:
        moves = zip(self._emulators, actions.tolist(), self._screens, strict=True)
        results = [emulator.step(action, screen) for emulator, action, screen in moves]
        reward, terminated, truncated = map(np.array, zip(*results, strict=True))
        frames, following, episodes = self._frames(self._screens), None, []
        if len(ended := np.flatnonzero(terminated | truncated)):
            for row in ended.tolist():
                emulator = self._emulators[row]
                episodes.append(Episode(self._slots[row], emulator.score, emulator.length, {}))
                emulator.reset(self._screens[row])
            following = frames.copy()
            frames[ended] = self._frames(self._screens[ended])
        return Transition(frames, reward, terminated, truncated, following, episodes)

    def state_dict(self) -> list[Any]:
        return [emulator.state_dict() for emulator in self._emulators]

    def restore(self, states: Sequence[Any], steps: int) -> tuple[Any, NDArray[np.bool_]]:
        """Restores the emulators, and returns their frames and a mask of the slots that restarted.

        A saved state does not include the screen, so only the frames of the restarted slots are
        valid. `AtariSlots` saves the frames of the other slots itself.
        """
        # A state from another version of ale-py is dropped, because its format may differ.
        states = [s if s and s["version"] == ale_py.__version__ else None for s in states]
        for row, (emulator, state) in enumerate(zip(self._emulators, states, strict=True)):
            if state is None:
                seed = derive_seed(self._seed, "atari", self._slots[row], steps)
                emulator.random = np.random.default_rng(seed)
                emulator.reset(self._screens[row])
            else:
                emulator.load_state_dict(state)
        return self._frames(self._screens), np.array([state is None for state in states])

    def close(self) -> None:
        self._emulators = []


class _Shrinker:
    """Downscales screens, so that each new pixel is the mean of the area that it covers.

    All sums are whole numbers below 2²⁴, which float32 represents exactly. So the result does not
    depend on the order of summation.
    """

    def __init__(self, shape: Sequence[int], size: Sequence[int]) -> None:
        self._size = size
        self._rows = _overlaps(shape[0], size[0]).astype(np.uint16)
        self._columns = _overlaps(shape[1], size[1])
        self._area = np.float32(len(self._rows) * len(self._columns))

    def __call__(self, screens: Screens) -> Screens:
        # This uses NumPy, because torch's threads would compete with the other emulators'
        # processes.
        frames = np.empty((len(screens), *self._size), np.uint8)
        for start in range(0, len(screens), _CACHED):
            lines = screens[start : start + _CACHED].reshape(-1, len(self._rows), screens.shape[2])
            sums = np.zeros((len(lines), self._rows.shape[1], screens.shape[2]), np.uint16)
            for old, new in zip(*self._rows.nonzero(), strict=True):
                sums[:, new] += np.multiply(lines[:, old], self._rows[old, new], dtype=np.uint16)
            pixels = sums.astype(np.float32).reshape(-1, self._size[0], len(self._columns))
            means = (pixels @ self._columns) / self._area
            frames[start : start + _CACHED] = np.rint(means).reshape(-1, *self._size)
        return frames


def _overlaps(old: int, new: int) -> NDArray[np.float32]:
    """Returns how much of each old pixel lies in each new pixel, when `old` pixels become `new`.

    The pattern repeats, so the result covers only one period. For 210 rows that become 84, the
    period is 5 old rows and 2 new rows, and the result is `[5, 2]`.
    """
    period = math.gcd(old, new)
    old, new = old // period, new // period
    units = np.arange(old * new)
    weights = np.zeros((old, new), np.float32)
    np.add.at(weights, (units // new, units // old), 1)
    return weights
