"""Your own training loop on any number of workers, through restarts. Nothing here knows of RL."""

from alf_ddp.adaptive.parallel import AdaptiveDataParallel
from alf_ddp.adaptive.sample_iterator import AdaptiveDataIterator
from alf_ddp.adaptive.token_iterator import AdaptiveBPTTIterator, BPTTBatch

__all__ = ["AdaptiveBPTTIterator", "AdaptiveDataIterator", "AdaptiveDataParallel", "BPTTBatch"]
