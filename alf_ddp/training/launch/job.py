"""Turns a run's settings and flags into a job, after all checks that need no folder."""

import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from alf_ddp.common import run_folder
from alf_ddp.common.validation import CountOrZero, Positive, check_fields, integers
from alf_ddp.distributed import collectives
from alf_ddp.distributed.processes import group
from alf_ddp.distributed.processes.cores import default_threads
from alf_ddp.distributed.processes.hardware import choose_devices, why_no_gpu
from alf_ddp.engine.block_choice import BlockChoice
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.environments.global_state import GlobalState
from alf_ddp.errors import MOST_PROCESSES, InputError
from alf_ddp.networks.observation_format import RULES_VERSION
from alf_ddp.storage.folder import Description, has_checkpoint, has_trained, read_description
from alf_ddp.training.build import as_bad_input
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.config_file import as_it_began, settings_of
from alf_ddp.training.hidden_settings import keep_uncertain
from alf_ddp.training.launch.checks import KeptSimulator, check_run
from alf_ddp.training.transfer import Origin

_Processes = Annotated[int, integers(1, MOST_PROCESSES)]
Settings = tuple[TrainerConfig, EnvironmentRecipe]


@dataclass(frozen=True)
class Placement:
    """The flags: who does a run's work, where it starts from, and where the results go."""

    root_dir: str | os.PathLike[str] | None = None
    num_workers: _Processes | None = None
    threads_per_worker: _Processes | None = None
    device: str = "auto"
    collective_timeout: Positive = 300
    max_restarts: CountOrZero = 0
    init_from: str | os.PathLike[str] | None = None
    allow_config_change: bool = False
    profile: bool = False
    init_checkpoint: str | int | None = None
    init_networks: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_fields(self, Placement, owner="")
        if self.init_from == "":
            raise InputError("init_from is empty. Name the folder of a run, or leave it out.")
        if isinstance(networks := self.init_networks, str):
            networks = networks.replace(",", " ").split()
            object.__setattr__(self, "init_networks", networks)
        if networks is not None and not (
            isinstance(networks, list | tuple) and {type(name) for name in networks} == {str}
        ):
            raise InputError(
                f"init_networks is {networks!r}. List names of networks, such as actor or "
                "encoder, or leave it out to take all networks."
            )
        for name in ("init_checkpoint", "init_networks"):
            if getattr(self, name) is not None and self.init_from is None:
                raise InputError(f"{name} has no effect without init_from. Give both, or neither.")
        if self.root_dir == "":
            raise InputError("root_dir is empty. Name a folder, or leave it out for a new one.")

    @property
    def origin(self) -> Origin | None:
        if self.init_from is None:
            return None
        return Origin(
            folder=Path(self.init_from).expanduser(),
            checkpoint="latest" if self.init_checkpoint is None else self.init_checkpoint,
            networks=tuple(self.init_networks or ()),
        )

    @property
    def folder(self) -> Path | None:
        return None if self.root_dir is None else Path(self.root_dir).expanduser()


@dataclass(frozen=True)
class Source:
    """Where a run's settings come from.

    Attributes:
        settings: makes them, in any process that has this one's gin bindings.
        as_gin: gives the text of `config.gin` for a seed, once everything has been built.
        name: starts the name of a new folder.
    """

    settings: Callable[[], Settings]
    as_gin: Callable[[int], str]
    name: str

    def read(self) -> Settings:
        with as_bad_input("The configuration cannot be used"):
            return self.settings()


@dataclass(frozen=True)
class Job:
    """A run that has been checked. Its workers get it once it has a `folder`.

    Attributes:
        devices: those of this machine's workers; once all have joined, by global rank.
        least_bytes: what its replay or its unroll takes.
        in_group: it is one of several seeds, whose progress another process shows.
        why_cpu: why `--device auto` has left a GPU unused; None if it has not.
    """

    settings: Callable[[], Settings]
    description: Description
    config_text: str
    placement: Placement
    devices: list[str]
    threads: int
    origin: Origin | None
    use_ddp: bool
    least_bytes: float
    blocks: BlockChoice
    why_cpu: str | None = None
    folder: Path = Path()
    global_state: GlobalState | None = None
    in_group: bool = False

    @property
    def seed(self) -> int:
        return self.description.seed


def is_joining() -> bool:
    """Whether this process is a worker of a job that another has started."""
    return collectives.in_group() or group.under_torchrun()


def prepare(
    source: Source,
    settings: Settings,
    placement: Placement,
    simulator: KeptSimulator,
    seed: int | None = None,
    why_cpu: str | None = None,
) -> Job:
    """Checks the run, and chooses its devices.

    Args:
        settings: the source's. A given `seed` takes the place of theirs.
        simulator: opens a batched environment, and keeps it open.
        why_cpu: a reason to use the CPU whatever the placement says.
    """
    workers, local_workers, local_rank = _count_workers(placement.num_workers)
    root_dir = placement.folder
    config, recipe = settings
    with as_bad_input(f"{root_dir} cannot be read"):
        earlier = _earlier_description(root_dir)
        seed = _choose_seed(config, earlier) if seed is None else seed
        origin = _choose_origin(placement.origin, root_dir, earlier)
        rules = _observation_rules(earlier, origin.folder if origin else None)
    why_cpu = why_cpu or why_no_gpu(placement.device)
    devices = choose_devices("cpu" if why_cpu else placement.device, local_workers)
    resumed = earlier if has_checkpoint(root_dir) else None
    findings = check_run(
        config,
        recipe,
        seed=seed,
        worker=int(os.environ["RANK"]) if group.under_torchrun() else collectives.rank(),
        workers=workers,
        local_workers=local_workers,
        device=devices[local_rank],
        may_use_cpu=placement.device == "auto" and not _was_on_gpu(resumed),
        origin=origin,
        observation_rules=rules,
        earlier_blocks=resumed.blocks if resumed else None,
        simulator=simulator,
    )
    if findings.prefers_cpu:
        devices = ["cpu"] * local_workers
        why_cpu = "networks this small are quicker on the CPU; to use the GPU, give --device cuda"
    threads = placement.threads_per_worker or default_threads(local_workers)
    text, use_ddp = source.as_gin(seed), is_joining() or workers > 1
    hidden_settings = findings.hidden_settings
    if resumed:
        text = as_it_began(text, resumed.settings)
        hidden_settings = keep_uncertain(now=hidden_settings, earlier=resumed.hidden_settings)
    description = Description(
        seed=seed,
        settings=settings_of(text),
        hidden_settings=hidden_settings,
        observation_rules=rules,
        blocks=findings.blocks.chosen,
    )
    return Job(
        settings=source.settings,
        description=description,
        config_text=text,
        placement=placement,
        devices=devices,
        threads=threads,
        origin=origin,
        use_ddp=use_ddp,
        least_bytes=findings.least_bytes,
        blocks=findings.blocks,
        why_cpu=why_cpu,
    )


def _was_on_gpu(resumed: Description | None) -> bool:
    """Whether the resumed run was on a GPU. It then stays there, to keep the same rounding."""
    if resumed is None or not resumed.starts:
        return False
    return bool(resumed.starts[-1].get("devices", ["cpu"])[0] != "cpu")


def _earlier_description(root_dir: Path | None) -> Description | None:
    if root_dir and has_trained(root_dir) and (root_dir / run_folder.DESCRIPTION).exists():
        return read_description(root_dir)
    return None


def _choose_seed(config: TrainerConfig, earlier: Description | None) -> int:
    if config.random_seed is not None:
        return config.random_seed
    return earlier.seed if earlier else secrets.randbits(31)


def _observation_rules(earlier: Description | None, init_from: Path | None) -> int:
    """Returns the version of the observation rules that existing weights were trained with."""
    source = earlier or _earlier_description(init_from)
    return source.observation_rules if source else RULES_VERSION


def _choose_origin(
    given: Origin | None, root_dir: Path | None, earlier: Description | None
) -> Origin | None:
    """Returns the run to take initial weights from, or None once this run has a checkpoint."""
    if earlier is None:
        return given
    firsts = [start for start in earlier.starts if not start.get("iteration")]
    recorded = Origin.of_start(firsts[-1]) if firsts else None
    if given and not (recorded and given.is_same_as(recorded)):
        raise InputError(
            f"{root_dir} holds a run that did not start from {given.folder}, or that took another "
            "checkpoint or other networks from there. To resume it, leave out --init_from; for a "
            "new run, choose another --root_dir."
        )
    if has_checkpoint(root_dir):
        return None
    return given or recorded


def _count_workers(requested: int | None) -> tuple[int, int, int]:
    """The workers in all, those on this machine, and this process's index among those."""
    if not is_joining():
        return requested or 1, requested or 1, 0
    layout = group.joined_layout()
    if requested not in (None, layout[0]):
        raise InputError(
            f"num_workers is {requested}, but this process belongs to a job of {layout[0]} "
            "workers. Leave num_workers out under torchrun."
        )
    return layout
