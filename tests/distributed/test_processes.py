import signal

import pytest

from alf_ddp import Interrupted
from alf_ddp.distributed.processes.signals import deferred_signals


def test_only_a_later_ctrl_c_cuts_the_last_save_short():
    with deferred_signals() as stop:
        signal.raise_signal(signal.SIGUSR1)
        stop.time -= 5
        signal.raise_signal(signal.SIGTERM)
        assert stop.signal_number == signal.SIGUSR1
        with pytest.raises(Interrupted):
            signal.raise_signal(signal.SIGINT)
