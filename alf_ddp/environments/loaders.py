"""Makes one environment from its name."""

import importlib
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import ale_py
import gymnasium
from gymnasium.envs.registration import EnvSpec

from alf_ddp.errors import InputError, import_extra, suggest

gymnasium.register_envs(ale_py)

_log = logging.getLogger(__name__)

Env = gymnasium.Env[Any, Any]

_PETTINGZOO_FAMILIES = "atari/", "butterfly/", "classic/", "mpe/", "sisl/"


def find_spec(env_name: str) -> EnvSpec:
    """Gymnasium's entry for `Id` or `module:Id`; without a version, the latest."""
    module, _, env_id = env_name.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise InputError(
                f"create_environment.env_name is {env_name!r}, but importing {module!r} failed: "
                f"{error}. Install it, or run from the folder that holds it."
            ) from error
    if env_id in gymnasium.registry:
        return gymnasium.registry[env_id]
    versions = [s for s in gymnasium.registry.values() if s.id == f"{env_id}-v{s.version}"]
    if not versions and env_id.startswith(_PETTINGZOO_FAMILIES):
        raise InputError(
            f"create_environment.env_name is {env_name!r}, which Gymnasium does not know. For one "
            "of PettingZoo's environments, set create_environment.env_load_fn = @load_pettingzoo."
        )
    if not versions:
        raise InputError(
            f"create_environment.env_name is {env_name!r}, which Gymnasium does not know."
            + (suggest(env_id, gymnasium.registry) or " For your own, write 'module:Id'.")
        )
    return max(versions, key=lambda spec: spec.version or 0)


def load_gymnasium(env_name: str, **env_kwargs: Any) -> Env:
    """Creates an environment with `gymnasium.make(env_name, **env_kwargs)`.

    This function is the default loader. If you name it as `env_load_fn` explicitly, an Atari game
    comes without the library's own preprocessing.
    """
    spec = find_spec(env_name)
    with ExitStack() as stack:
        if str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
            import_extra("imageio", spec.id, "mujoco")
            stack.enter_context(_mujoco_warnings_logged(import_extra("mujoco", spec.id, "mujoco")))
        if str(spec.entry_point).startswith("gymnasium.envs.box2d"):
            with warnings.catch_warnings(action="ignore"):  # SWIG's, of its own types
                import_extra("Box2D", spec.id, "box2d")
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", message=".*is out of date")  # it would come once a slot
        return gymnasium.make(spec.id, **env_kwargs)


@contextmanager
def _mujoco_warnings_logged(mujoco: Any) -> Iterator[None]:
    """MuJoCo would print its remarks on a model once a slot, and leave a file of them behind."""
    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(
        lambda text: _log.info("MuJoCo: %s", text, extra={"console": False})
    )
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)


def load_gym(env_name: str, **env_kwargs: Any) -> Env:
    """Creates an environment that is registered with the old `gym` package.

    Use this function as `env_load_fn`. It passes `env_kwargs` to `gym.make`, and adapts the result
    to Gymnasium's interface.
    """
    # gym's checker uses names that NumPy 2 has removed.
    return as_gymnasium(
        _from_gym_extra("gym").make(env_name, disable_env_checker=True, **env_kwargs)
    )


def as_gymnasium(env: object) -> Env:
    if isinstance(env, gymnasium.Env):
        return env
    if "gym" in sys.modules and isinstance(env, sys.modules["gym"].Env):
        adapter = _from_gym_extra("shimmy.openai_gym_compatibility").GymV26CompatibilityV0
        return cast(Env, adapter(env=env))
    raise InputError(
        f"create_environment.env_load_fn returned a {type(env).__name__}; "
        "it must return one gymnasium.Env, or PettingZoo's ParallelEnv or AECEnv."
    )


def _from_gym_extra(module: str) -> Any:
    return import_extra(module, "An old gym environment", "gym")


def load_pettingzoo(env_name: str, **env_kwargs: Any) -> Any:
    """Creates a PettingZoo environment from its id, such as `classic/connect_four-v3`.

    Use this function as `env_load_fn`. It returns the parallel form of the environment if there is
    one, and otherwise the turn-based form. `env_kwargs` are passed to the environment.
    """
    pettingzoo = import_extra("pettingzoo", "An environment of PettingZoo", "pettingzoo")
    if env_name.startswith("mpe/"):
        import_extra("mpe2", env_name, "pettingzoo")  # which registers them
    registries = {"parallel": pettingzoo.parallel_registry, "aec": pettingzoo.aec_registry}
    kind = next((kind for kind, known in registries.items() if env_name in known), None)
    if kind is None:
        known = [name for registry in registries.values() for name in registry]
        raise InputError(
            f"create_environment.env_name is {env_name!r}, which PettingZoo does not know."
            + (suggest(env_name, known) or " pettingzoo.pprint_registry() lists its ids.")
        )
    return pettingzoo.make(kind, env_name, **env_kwargs)


def load_mjlab(env_name: str, num_envs: int, device: object, play: bool = False) -> Any:
    """Creates one of mjlab's tasks as a batched simulator.

    Use this function as `env_load_fn`, together with `create_environment.batched = True`.

    Args:
        env_name: the task's id in mjlab's registry.
        num_envs: the number of environments to simulate. The trainer passes this argument.
        device: the device on which to simulate. The trainer passes this argument.
        play: if True, use the task's configuration for playing instead of the one for training.
    """
    try:
        importlib.import_module("mjlab.tasks")  # which registers them
    except ImportError as error:
        raise InputError(f"load_mjlab needs the package mjlab: {error}. Install it.") from error
    registry = importlib.import_module("mjlab.tasks.registry")
    if env_name not in (known := registry.list_tasks()):
        raise InputError(
            f"create_environment.env_name is {env_name!r}, which mjlab does not know."
            + (suggest(env_name, known) or f" It has {', '.join(known)}.")
        )
    settings = registry.load_env_cfg(env_name, play=play)
    settings.scene.num_envs = num_envs
    return importlib.import_module("mjlab.envs").ManagerBasedRlEnv(settings, device=str(device))
