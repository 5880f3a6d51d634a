"""Reads any model that a run has kept: the latest, the best, or that of a checkpoint."""

import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from alf_ddp.common import run_folder
from alf_ddp.common.tensor_trees import read_tensors
from alf_ddp.distributed.checkpoint_folder import CheckpointFolder
from alf_ddp.errors import InputError, printable, suggest
from alf_ddp.storage.model_file import Spaces, StoredModel, read_model, reading, spaces_from_json

_FILES = {"latest": run_folder.MODEL, "best": run_folder.BEST_MODEL}


def read_kept_model(folder: Path, choice: str | int) -> StoredModel:
    if isinstance(choice, str) and choice in _FILES:
        return read_model(folder, _FILES[choice])
    is_number = isinstance(choice, numbers.Integral) and not isinstance(choice, bool)
    if not (is_number or (isinstance(choice, str) and choice.isdecimal() and len(choice) < 30)):
        raise InputError(
            f"The checkpoint is {choice!r}; it must be best, latest, or the iteration of a kept "
            f"checkpoint.{suggest(str(choice), _FILES)}"
        )
    latest, checkpoints = read_model(folder), CheckpointFolder(folder / run_folder.CHECKPOINTS)
    if not (path := (kept := checkpoints.by_step()).get(int(choice))):
        raise InputError(
            f"{printable(str(folder))} has no checkpoint of iteration {int(choice)}. Choose from "
            f"{', '.join([*_FILES, *map(str, kept)])}. TrainerConfig.num_checkpoints sets how many "
            "are kept."
        )
    with reading(path):
        shared = checkpoints.read_alone(path, "shared")
        wrappers = {}
        if latest.wrapper_state:  # asked first, since this part may hold all of replay
            slot = checkpoints.read_alone(path, "slots-0")["slots"][0]
            wrappers = slot["rollout"]["environment"].get("for_evaluation", {})
        model = model_in_checkpoint(shared, latest.spaces)
    weights = {name: x for name, x in model.weights.items() if isinstance(x, Tensor)}
    return model._replace(weights=weights, wrapper_state=wrappers)


def model_in_checkpoint(shared: Mapping[str, Any], spaces: Spaces | None) -> StoredModel:
    """Reads the model from a checkpoint's part `shared`.

    `spaces` is used only if the checkpoint does not hold the spaces itself.
    """
    return StoredModel(
        weights=read_tensors(shared["model"]),
        spaces=spaces_from_json(shared.get("spaces")) or spaces,
        activations=shared.get("activations"),
        wrapper_state={},
        initial=shared.get("initial"),
        attributes=shared.get("attributes", {}),
    )
