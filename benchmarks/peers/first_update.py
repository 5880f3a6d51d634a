"""A gin import that has each worker print when its first update ended, as the peers do.

metrics.jsonl cannot tell: its rows follow whole iterations, of up to 80 updates.
"""

import json
import sys
import time
from typing import Any

import torch

from alf_ddp.engine.update import Update
from alf_ddp.recording.backends.native.queue import run_queued

_update = Update._update


def _first_update(*arguments: Any, **options: Any) -> bool:
    Update._update = _update  # so that no later update pays for this
    goes_on = _update(*arguments, **options)
    run_queued()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    sys.stdout.write(json.dumps({"first_update": time.time()}) + "\n")
    sys.stdout.flush()
    return goes_on


Update._update = _first_update
