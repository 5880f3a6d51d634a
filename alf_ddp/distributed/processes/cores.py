"""The cores and the memory that this process may use."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MOST_SLEEPERS = 256


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process's affinity, cgroup quotas and SLURM allow it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    allotted = os.environ.get("SLURM_CPUS_PER_TASK", "")  # not every cluster enforces it
    limits = [cores or 1, *_quotas(root), *([int(allotted)] if allotted.isdigit() else [])]
    return max(1, int(min(limits)))


def default_threads(processes: int) -> int:
    """For each of so many `processes` of this machine: a share of the cores, or fewer if asked."""
    share = max(1, usable_cores() // processes)
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # it may list levels
    return min(share, int(asked)) if asked.isdecimal() and int(asked) else share


@contextmanager
def spinning_briefly(threads: int) -> Iterator[None]:
    """Keeps torch's idle `threads` from spinning for milliseconds on cores that others need.

    The command does that through GOMP_SPINCOUNT, which is read only as torch loads. But GNU OpenMP
    also spins briefly while it has more threads than there are CPUs, so this keeps some asleep.
    """
    parallel = getattr(libc := ctypes.CDLL(None), "GOMP_parallel", None)
    is_chosen = os.environ.keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}
    if threads == 1 or is_chosen or not (parallel and hasattr(os, "sched_getaffinity")):
        yield
        return
    size = min(max(len(os.sched_getaffinity(0)) - threads + 2, 2), _MOST_SLEEPERS)
    has_ended = threading.Event()

    def keep_a_team() -> None:
        parallel(libc.getpid, None, size, 0)  # its threads live as long as this one
        has_ended.wait()

    threading.Thread(target=keep_a_team, name="idle OpenMP team", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def usable_memory(root: Path = Path("/")) -> int:
    """The bytes of memory that the machine has, and cgroups and ulimit allow this process."""
    # Imported here because Windows lacks it, and `signals` gives Windows a clear error.
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if (most := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(most)
    for folder, unified in _cgroups(root, "memory"):
        text = _read(folder / ("memory.max" if unified else "memory.limit_in_bytes")).strip()
        if text.isdigit():
            limits.append(int(text))
    return min(limits)


def keep_freed_memory() -> None:
    """Stops glibc from returning each iteration's tensors to the system, to fault them in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**25)


def _quotas(root: Path) -> Iterator[float]:
    for folder, unified in _cgroups(root, "cpu"):
        files = ["cpu.max"] if unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        words = " ".join(_read(folder / name) for name in files).split()
        if len(words) == 2 and words[0].isdigit():  # no limit is "max" or -1
            yield int(words[0]) / int(words[1])


def _cgroups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of our cgroup and those above it, and whether each is of version 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group, top = Path(path.lstrip("/")), controller if controllers else ""
        for level in (group, *group.parents):
            yield root / "sys/fs/cgroup" / top / level, not controllers


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
