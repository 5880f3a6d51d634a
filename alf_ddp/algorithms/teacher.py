"""A stored run's policy inside another algorithm, which asks it what it would do."""

import zlib
from typing import Any, Protocol, runtime_checkable

import torch
from gymnasium import Space
from torch import Tensor, nn

from alf_ddp.algorithms.base import Algorithm, act, defines, first_weight, initial_state
from alf_ddp.algorithms.context import context, current_context, report_nothing
from alf_ddp.algorithms.groups import algorithms_by_group, weights_prefix
from alf_ddp.algorithms.needed_parts import needed_parts, with_zeros
from alf_ddp.environments.actions import ActionLimits
from alf_ddp.environments.checks.space_changes import describe_space, other_bounds, other_layout
from alf_ddp.environments.nested_spaces import (
    ONLY_GROUP,
    MaskedSpace,
    Path,
    leaf_at,
    leaves,
    part_name,
    spaces_by_group,
)
from alf_ddp.errors import InputError
from alf_ddp.recording import recordable

Spaces = tuple[Space[Any], Space[Any]]  # of observations and of actions


@runtime_checkable
class PolicySource(Protocol):
    """Something that can load a trained policy, such as `alf_ddp.StoredPolicy`."""

    def load(self) -> tuple[Algorithm, Spaces]:
        """The trained algorithm, and the spaces that it was trained on."""


@recordable(parts=False)
class Teacher(nn.Module):
    """A module that gives the greedy actions of a stored policy.

    Keep it as an attribute of your algorithm.

    The policy is loaded only for training. Its weights are not trained, exchanged between workers
    or saved. So the student's run can be loaded and exported without the teacher's folder.

    Args:
        policy: the `alf_ddp.StoredPolicy` whose actions to give.
    """

    def __init__(self, policy: PolicySource) -> None:
        super().__init__()
        if isinstance(policy, type) or not isinstance(policy, PolicySource):
            raise InputError(
                f"The teacher is {policy!r}; it must be a StoredPolicy. In gin, write "
                "@StoredPolicy(), and set StoredPolicy.root_dir to the teacher's run folder."
            )
        self._source = policy
        # The tuple keeps torch from registering the policy as a submodule.
        self.borrowed_modules: tuple[Algorithm, ...] = ()
        self._needed: list[Path] = []
        self._limits: tuple[ActionLimits, ...] = ()

    @property
    def is_loaded(self) -> bool:
        """Whether the policy is loaded. This is False outside training, as in a stored student."""
        return bool(self.borrowed_modules)

    def initial_state(self, batch_size: int) -> Any:
        return initial_state(self.borrowed_modules[0], batch_size) if self.is_loaded else ()

    @torch.no_grad()
    def forward(self, state: Any = ()) -> tuple[Any, Any]:
        """Returns the teacher's actions `[B, ...]` and its next recurrent state.

        Call this in `rollout_step`. The teacher reads the current step's raw observation by itself,
        and normalizes it with the statistics from the teacher's own training.
        """
        if (time_step := current_context().raw_time_step) is None:
            raise InputError("A Teacher can be called only in rollout_step, during training.")
        (algorithm,) = self.borrowed_modules
        parts = {path: leaf_at(time_step.observation, path) for path in self._needed}
        observation = with_zeros(parts, self._space, time_step.reward.dtype)
        time_step = time_step._replace(observation=observation, next_observation=observation)
        with context(report=report_nothing):
            step = act(algorithm, algorithm.normalizers.time_step(time_step), state, greedy=True)
        return self._limits[0](step.output, counts_from_zero=True), step.state

    def load(self, students: Spaces, like: Tensor, group: str) -> int:
        """Loads the policy, and returns a checksum of its weights. The trainer calls this.

        Args:
            students: the observation space and the action space of the student's environment.
            like: a tensor with the device and the dtype that the policy should have.
            group: the name of the student's group of agents. If the teacher's run has groups too,
                the group of the same name teaches.
        """
        stored, spaces = self._source.load()
        teachers = algorithms_by_group(stored)
        if (source := group if group in teachers else ONLY_GROUP) not in teachers:
            raise InputError(
                f"The teacher has the groups {', '.join(teachers)}. Give the student's "
                "create_environment.agent_groups those names."
            )
        algorithm, (self._space, actions) = teachers[source], spaces_by_group(spaces)[source]
        if not defines(algorithm, "predict_step"):
            raise InputError(
                f"The teacher needs {type(algorithm).__name__}.predict_step to choose its "
                "actions. Define that method."
            )
        if other_layout(actions, students[1]) or other_bounds(actions, students[1]):
            raise InputError(
                f"The teacher was trained on the actions {describe_space(actions)}, but the "
                f"environment has {describe_space(students[1])}. Give the environment the same "
                "action space as the teacher's."
            )
        if (is_masked := isinstance(self._space, MaskedSpace)) != isinstance(
            students[0], MaskedSpace
        ):
            raise InputError(
                f"The teacher was trained with create_environment.action_mask = {is_masked}. Give "
                "the student's environment the same setting."
            )
        self._needed = needed_parts(algorithm, self._space, greedy=True)
        trained, given = dict(leaves(self._space)), dict(leaves(students[0]))
        for path in self._needed:
            if path not in given or other_layout(trained[path], given[path]):
                raise InputError(
                    f"The teacher reads {part_name(path)}, a {describe_space(trained[path])}, but "
                    f"the environment has {describe_space(students[0])}. Add that part to the "
                    "environment's observation, and hide it from the student with "
                    "observation_keys."
                )
        checksum = weights_checksum(algorithm)
        self.borrowed_modules = (algorithm.requires_grad_(False).to(like.device, like.dtype),)
        self._limits = (ActionLimits(actions).to(like.device, like.dtype),)
        return checksum


def load_teachers(algorithm: Algorithm, students: Spaces) -> dict[str, int]:
    """Loads the algorithm's teachers on its device. Returns their weights' checksums by name."""
    spaces = spaces_by_group(students)
    return {
        weights_prefix(group) + name: module.load(
            spaces[group], like=first_weight(own), group=group
        )
        for group, own in algorithms_by_group(algorithm).items()
        for name, module in own.named_modules()
        if isinstance(module, Teacher)
    }


def weights_checksum(module: nn.Module) -> int:
    value = 0
    for tensor in module.state_dict().values():
        if isinstance(tensor, Tensor):
            value = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, value)
    return value
