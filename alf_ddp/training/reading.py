"""Reads from a run's folder, and says in one line what is wrong with it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from alf_ddp import run_folder
from alf_ddp.errors import InputError, printable, suggest, what_is_wrong
from alf_ddp.training.model_file import StoredModel, activations, load_model


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    name = printable(str(path))
    try:
        yield path
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError) as error:
        reason = printable(what_is_wrong(error))
        raise InputError(f"{name} is damaged ({reason}). Restore it from a copy.") from error


def read_model(folder: Path) -> StoredModel:
    name = printable(str(folder))
    with reading(folder):
        around = [p for p in list(folder.parents)[:2] if (p / run_folder.DESCRIPTION).exists()]
        if around and not (folder / run_folder.DESCRIPTION).exists():
            raise InputError(f"{name} is no run's folder. Give {printable(str(around[0]))}.")
        if not folder.is_dir():
            nearby = [printable(str(other)) for other in folder.parent.glob("*") if other.is_dir()]
            remedy = suggest(name, nearby) or " Give the --root_dir of a run."
            raise InputError(f"There is no folder {name}.{remedy}")
        if not (folder / run_folder.DESCRIPTION).exists():
            inner = sorted(folder.glob(f"*/{run_folder.DESCRIPTION}"))
            example = f", such as {printable(str(inner[0].parent))}" if inner else ""
            raise InputError(
                f"{name} holds no run: it has no {run_folder.DESCRIPTION}. "
                f"Give the --root_dir of a run{example}."
            )
        if not (folder / run_folder.MODEL).exists():
            raise InputError(
                f"{name} has no {run_folder.MODEL}. Let the run train first, or restore the file."
            )
    with reading(folder / run_folder.MODEL) as path:
        return load_model(path)


def load_weights(
    module: nn.Module, weights: Mapping[str, Any], kinds: Mapping[str, str] | None = None
) -> str | None:
    """Loads `weights`, or names some that do not fit. `kinds` are the activations they had."""
    expected = {k: v for k, v in module.state_dict().items() if isinstance(v, Tensor)}
    given = {k: v for k, v in weights.items() if isinstance(v, Tensor)}
    misfits = sorted(expected.keys() ^ given.keys())
    if kinds is not None and not misfits:
        misfits = sorted({name for name, _ in activations(module).items() ^ kinds.items()})
    if not misfits:
        try:
            module.load_state_dict(weights, strict=False)
            return None
        except RuntimeError:
            misfits = [name for name in expected if expected[name].shape != given[name].shape]
            if not misfits:
                raise
    return printable(", ".join(misfits[:3]))


def take_weights(module: nn.Module, folder: Path) -> None:
    """For `--init_from`."""
    model = read_model(folder)
    if misfits := load_weights(module, model.weights, model.activations):
        raise InputError(
            f"The weights in {printable(str(folder))} do not fit this run's algorithm: they differ "
            f"in {misfits}. Use the same networks and normalizers, or leave out --init_from."
        )
