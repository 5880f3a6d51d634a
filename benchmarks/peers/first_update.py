"""A gin import that has each worker print when its first update ended, as the peers do.

metrics.jsonl cannot tell: its rows follow whole iterations, of up to 80 updates.
"""

import json
import sys
import time
from typing import Any

import torch

from alf_ddp.algorithms.learner import Learner

_update = Learner.update


def _first_update(*arguments: Any, **options: Any) -> None:
    Learner.update = _update  # so that no later update pays for this
    _update(*arguments, **options)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    sys.stdout.write(json.dumps({"first_update": time.time()}) + "\n")
    sys.stdout.flush()


Learner.update = _first_update
