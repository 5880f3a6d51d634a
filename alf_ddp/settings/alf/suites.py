"""Translates ALF's environment, its wrappers and its data transformers."""

import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
from gymnasium import Space

from alf_ddp.common.gin_tree import Reference
from alf_ddp.environments.backends.atari import is_atari
from alf_ddp.environments.loaders import find_spec, load_gym, load_gymnasium
from alf_ddp.errors import InputError, describe, import_extra
from alf_ddp.settings.alf.calls import Call
from alf_ddp.settings.alf.simulators import ROBOTICS, Outline, known_outline, latest_robotics_id

_OURS = "create_environment"


class Task(NamedTuple):
    """`action_space` is None if the environment cannot be made."""

    slots: int
    action_space: Space[Any] | None


def translate_environment(trainer: Call) -> Task:
    draft = trainer.draft
    create = Call(draft, _OURS)
    slots = 1 if create.get("nonparallel") else create.get("num_parallel_environments")
    load = create.part("env_load_fn")
    env = _outline(create, is_robotics=load.name == "suite_robotics.load") if load else None
    create.put("num_parallel_environments", value=slots)
    steps = _parts(trainer, "data_transformer_ctor")
    if load:
        Call(draft, "suite_gym.wrap_env")
        steps = _parts(load, "gym_env_wrappers") + steps
        _put_frames(create, load, steps, env)
    _put_rewards(trainer, steps)
    by_name = {step.name: step for step in steps}
    if scale := by_name.get("ImageScaleTransformer"):
        for argument, ours in (("min", 0), ("max", 1)):
            if scale.get(argument) != ours:
                scale.remark(argument)
    elif env and env.has_pixels:
        draft.notes.append("Without an ImageScaleTransformer, ALF's pixels go to 255; ours to 1.")
    if normalizer := by_name.get("ObservationNormalizer"):
        normalizer.put("mode", value=True)
        normalizer.put("clipping", value=max(normalizer.get("clipping"), 0) or None)
    if hindsight := by_name.get("HindsightExperienceTransformer"):
        put_hindsight(hindsight)
    draft.is_partial |= env is None
    return Task(slots, env.action_space if env else None)


def put_hindsight(hindsight: Call) -> None:
    hindsight.copy()
    Call(hindsight.draft, "l2_dist_close_reward_fn")


def _parts(call: Call, argument: str) -> list[Call]:
    references = call.get(argument)
    call.draft.is_partial |= call.statement(argument) in call.draft.obstacles
    return [call.follow(argument, reference) for reference in references]


def _outline(create: Call, is_robotics: bool) -> Outline | None:
    """Puts the environment's name, and says what it is like. None if that cannot be found out."""
    name, needs_simulator = create.get("env_name"), create.draft.needs_simulator
    is_gyms = "gym" in sys.modules and name in sys.modules["gym"].envs.registry
    try:
        try:
            current = _current_name(name, is_robotics=is_robotics, needs_simulator=needs_simulator)
            load = load_gymnasium
        except InputError:
            if not is_gyms:
                raise
            current, load = name, load_gym
            create.draft.add(f"{_OURS}.env_load_fn", Reference("load_gym"))
        create.put("env_name", value=current, noted=current != name)
        if not needs_simulator and (known := known_outline(current)):
            return known
        env = load(current)
        env.close()
    except Exception as error:
        reason = describe(error)
        if is_robotics and isinstance(error, AssertionError):
            reason = "Gymnasium-Robotics does not fit this MuJoCo: pip install 'mujoco<3.12'"
        create.refuse("env_name", reason)
        return None
    has_pixels = len(env.observation_space.shape or ()) == 3
    return Outline(env.action_space, has_pixels=has_pixels, spec=env.spec)


def _current_name(name: str, is_robotics: bool, needs_simulator: bool) -> str:
    """That of the nearest version which runs today."""
    match = re.fullmatch(r"(.*)-v(\d{1,9})", name)
    stem, version = (match[1], int(match[2])) if match else (name, None)
    if is_robotics or re.match("Fetch|Hand(Reach|Manipulate)", name):
        try:
            import_extra(ROBOTICS, name, "robotics")
        except InputError:
            if needs_simulator or not (known_id := latest_robotics_id(stem)):
                raise
            return f"{ROBOTICS}:{known_id}"
        return f"{ROBOTICS}:{find_spec(stem).id}"
    if version is None or not any(each.name == stem for each in gymnasium.registry.values()):
        find_spec(name)
        return name
    latest = find_spec(stem)
    if str(latest.entry_point).startswith("gymnasium.envs.mujoco") and version < 5:
        # v4 observes what the retired ones did, but Pusher's needs a retired MuJoCo.
        return latest.id if stem == "Pusher" else f"{stem}-v4"
    is_retired = name not in gymnasium.registry and version < (latest.version or 0)
    return latest.id if is_retired else find_spec(name).id


def _put_frames(create: Call, load: Call, steps: Sequence[Call], env: Outline | None) -> None:
    """What goes into `env_kwargs` and `wrappers`."""
    draft, limit = create.draft, load.get("max_episode_steps")
    stacks = [step for step in steps if step.name in ("FrameStacker", "FrameStack")]
    if len(stacks) > 1:
        load.refuse("gym_env_wrappers", "Frames can be stacked only once here.")
    size = stacks[0].get("stack_size") if stacks else 1
    atari = next((step for step in steps if step.name == "DMAtariPreprocessing"), None)
    spec = env.spec if env else None
    is_game = bool(spec and is_atari(spec))
    skips_frames = bool(spec and is_game and spec.kwargs["frameskip"] != 1)
    if env and (bool(atari) != is_game or skips_frames):
        create.refuse(
            "env_name",
            "An Atari game needs a NoFrameskip id, and DMAtariPreprocessing in "
            "suite_gym.load.gym_env_wrappers. No other environment can have that wrapper.",
        )
    if atari:
        side = atari.get("screen_size")
        options = {"frameskip": atari.get("frame_skip"), "noop_max": atari.get("noop_max")}
        options |= {"img_height": side, "img_width": side, "stack_num": size}
        atari.put("frame_skip", value=options | ({"max_episode_steps": limit} if limit else {}))
        return
    if limit is not None:
        load.put("max_episode_steps", value={"max_episode_steps": limit or -1})
    wrappers = []
    has_hindsight = any(step.name == "HindsightExperienceTransformer" for step in steps)
    if load.name == "suite_robotics.load":
        draft.add(f"{_OURS}.info_keys", ("is_success",))
        if load.get("concat_desired_goal"):
            wrappers.append("FilterObservation")
            load.put("concat_desired_goal", value=["observation", "desired_goal"])
            if has_hindsight:
                load.refuse("concat_desired_goal", "Hindsight needs the goals. Set it to False.")
    if size > 1:
        wrappers.append("FrameStackObservation")
        stacks[0].put("stack_size")
        if has_hindsight:
            stacks[0].refuse("stack_size", "Hindsight cannot relabel stacked goals. Set it to 1.")
    if wrappers:
        draft.add(f"{_OURS}.wrappers", list(map(Reference, wrappers)))


def _put_rewards(trainer: Call, steps: Sequence[Call]) -> None:
    """Ours are clipped, scaled and normalized, in that order."""
    clip, scale, last = float("inf"), 1.0, {}
    for step in steps:
        if "RewardNormalizer" in last and step.name.startswith("Reward"):
            why = f"{step.name} can only come before RewardNormalizer here."
            trainer.refuse("data_transformer_ctor", why)
        last[step.name] = step
        if step.name == "RewardScaling":
            scale *= step.get("scale")
        elif step.name == "RewardClipping":
            clip = min(clip, step.get("minmax") / scale)
    for name, argument, value in (
        ("RewardClipping", "minmax", clip),
        ("RewardScaling", "scale", scale),
        ("RewardNormalizer", "update_mode", True),
    ):
        if name in last:
            last[name].put(argument, value=value)
