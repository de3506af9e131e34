"""The process that workers are forked from.

It is a fresh interpreter that imports TVM once and never starts a thread, so forking it is safe
and replacing a crashed worker takes milliseconds. It never runs a kernel either, so it is always
able to notice that its parent is gone, and to take the workers with it.
"""

from __future__ import annotations

import errno
import gc
import os
import resource
import shutil
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

from .host import die_with_parent
from .messages import Reply, encode
from .workers import readable, share_zygote


def main(control_fd: int, parent: int, scratch: str, cpus: list[int]) -> None:
    """Fork a worker for each socket that comes through `control_fd`, until `parent` ends."""
    control = socket.socket(fileno=control_fd)
    channels: dict[int, socket.socket] = {}
    try:
        gc.disable()
        with suppress(OSError, AttributeError):
            os.sched_setaffinity(0, cpus)  # OpenMP may have bound the thread that started this one.
        sys.modules["torch"] = None  # type: ignore[assignment]  # TVM would import it, for seconds.
        from . import jobs, pool

        pool.prepare_to_fork()
        gc.freeze()
        gc.enable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        wake, waker = socket.socketpair()
        inner, from_workers = socket.socketpair()
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)

        while os.getppid() == parent:
            ready = readable([control, inner, wake], 0.25)
            if wake in ready:
                wake.recv(4096)
                _report_deaths(channels)
            if control in ready or inner in ready:
                message, fds, *_ = socket.recv_fds(control if control in ready else inner, 1, 1)
                if not message:
                    break
                if not fds:  # Its sender sees the channel close.
                    print(os.strerror(errno.EMFILE), file=sys.stderr, flush=True)
                    continue
                channel = socket.socket(fileno=fds[0])
                try:
                    pid = os.fork()
                except OSError as error:
                    with channel, suppress(OSError):
                        channel.sendall(encode(Reply(message=error.strerror or "")))
                    continue
                if pid:
                    channels[pid] = channel
                    continue
                try:
                    _become_worker([control, inner, wake, waker, *channels.values()])
                    share_zygote(from_workers, Path(scratch))
                    jobs.serve(channel, Path(scratch))
                finally:
                    os._exit(0)
    finally:
        for pid in channels:
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _become_worker(inherited: list[socket.socket]) -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    os.setpgid(0, 0)  # So that a linker dies with its worker.
    die_with_parent()
    for other in inherited:
        other.close()


def _report_deaths(channels: dict[int, socket.socket]) -> None:
    while channels:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if not pid:
            return
        with channels.pop(pid) as channel, suppress(OSError):
            channel.sendall(b"\n" + encode(Reply(exit_code=os.waitstatus_to_exitcode(status))))
