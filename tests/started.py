"""Python processes that have done the slow imports already, for the tests to share.

Importing torch takes longer than most tests. So one server imports it, and the tests' workers and
commands are forks of that server. They are real processes, and none has run any other code.
"""

import atexit
import fcntl
import gc
import multiprocessing
import multiprocessing.spawn
import multiprocessing.util
import os
import pickle
import re
import runpy
import signal
import socket
import sys
import traceback
from pathlib import Path

WORKER_NAME = "spawn_main"  # as in the command line of a worker that is really spawned

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    [
        *("alf_ddp.settings.gin_run", "alf_ddp.policies", "alf_ddp.adaptive"),
        *("torch._dynamo", "torch.utils.tensorboard", "torch.distributed.run"),
        *("tensorboard.backend.event_processing.event_file_loader", "psutil", "pytest"),
    ]
)


class StartedPython:
    """As a `Popen` of `python *arguments` in a session of its own, for a module or a script."""

    def __init__(self, arguments, env, output):
        self._process = context.Process(target=_run_as_main, args=(arguments, env, output))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.returncode is not None, f"It has not ended within {timeout} s."
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def _run_as_main(arguments, env, output):
    gc.freeze()
    os.setsid()
    os.environ.clear()
    os.environ.update(env)
    with open(output, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    multiprocessing.process._parent_process = None  # a command is nobody's worker
    if "torch.distributed.run" not in arguments:
        keep_spares(4)
    try:
        if arguments[0] == "-m":
            sys.argv, sys.path[:0] = arguments[1:], [os.getcwd()]
            sys.modules.pop(arguments[1], None)
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[:0] = arguments, [str(Path(arguments[0]).resolve().parent)]
            runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")
    finally:
        atexit._run_exitfuncs()


def keep_spares(count):
    """Forks children that stand in for the next `count` Pythons that this process spawns.

    Call it before anything else has run. A spare then knows no more than a new Python would, and
    gets its work through multiprocessing's pipe in the same way.
    """
    spares, really_spawn = [], multiprocessing.util.spawnv_passfds
    for _ in range(count):
        ours, theirs = socket.socketpair()
        if not (pid := os.fork()):
            for connection in (ours, *(earlier for _, earlier in spares)):
                connection.close()
            _serve_as_spare(theirs)
        theirs.close()
        spares.append((pid, ours))

    def spawn(path, arguments, descriptors):
        if not (spares and "--multiprocessing-fork" in arguments):
            return really_spawn(path, arguments, descriptors)
        pid, connection = spares.pop(0)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        message = arguments[-2], list(descriptors), dict(os.environ), mask
        with connection:
            socket.send_fds(connection, [pickle.dumps(message)], list(descriptors))
        return pid

    multiprocessing.util.spawnv_passfds = spawn


def _renumber(descriptors, numbers):
    """A spawned process has its files under the numbers that they have in its parent."""
    aside = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for each in descriptors:
        os.close(each)
    for each, number in zip(aside, numbers, strict=True):
        os.dup2(each, number)
        os.close(each)


def _serve_as_spare(connection):
    status = 0
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        message, descriptors, *_ = socket.recv_fds(connection, 2**20, 16)
        if message:  # else the parent has ended without needing this one
            code, numbers, env, mask = pickle.loads(message)
            Path("/proc/self/comm").write_text(WORKER_NAME)
            os.environ.update(env)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            connection.close()
            _renumber(descriptors, numbers)
            arguments = {k: int(x) for k, x in re.findall(r"(\w+)=(\d+)", code)}
            # multiprocessing asks for these: that it is a spawned process, and whose.
            sys.argv = ["-c", "--multiprocessing-fork"]
            multiprocessing.spawn.spawn_main(**arguments)
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else 1
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
        status = 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
