"""A gin import that has each worker print when its first update ended, as the peers do.

metrics.jsonl cannot tell: its rows follow whole iterations, of up to 80 updates.
"""

import json
import sys
import time
from typing import Any

import torch

from alf_ddp.optim.step import Optimizers

_step = Optimizers.step


def _first_update(*arguments: Any, **options: Any) -> None:
    Optimizers.step = _step  # so that no later update pays for this
    _step(*arguments, **options)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    sys.stdout.write(json.dumps({"first_update": time.time()}) + "\n")
    sys.stdout.flush()


Optimizers.step = _first_update
