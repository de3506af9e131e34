"""The server's side of a worker process, which does whatever needs TVM."""

from __future__ import annotations

import asyncio
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from . import worker
from .schema import Refusal
from .stored import Devices
from .worker import Order, Progress, Reply

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    f"from {worker.__name__} import main; main(int(sys.argv[2]), sys.argv[3])"
)
_LONGEST_REPLY = 64 << 20


class WorkerProcess:
    """A process that takes one order at a time, is started as needed, and dies with the server."""

    def __init__(self, devices: Devices) -> None:
        self._devices, self._lock = devices, asyncio.Lock()
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> asyncio.subprocess.Process:
        if not self._process or self._process.returncode is not None:
            paths = [str(Path(__file__).parents[3]), *filter(None, sys.path[1:])]
            arguments = (json.dumps(paths), str(os.getpid()), worker.encode(self._devices))
            hidden = {name: v for name, v in os.environ.items() if name != "SEARCHPOLICY_TOKEN"}
            hidden["SEARCHPOLICY_CACHE_SIZE"] = "0"  # A job's weights must go when the job does.
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-c", _BOOT, *arguments),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                limit=_LONGEST_REPLY,
                start_new_session=True,  # Ctrl-C is for the server to handle.
                env={"OPENBLAS_THREAD_TIMEOUT": "4"} | hidden,
            )
        return self._process

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def ask(
        self, order: Order, seconds: float, on_progress: Callable[[Progress], None] = lambda _: None
    ) -> dict[str, object]:
        """Send an order and wait for its answer. Raises Refusal if it fails or takes too long."""
        async with self._lock:
            try:
                async with asyncio.timeout(seconds):
                    reply = await self._exchange(order, on_progress)
            except BaseException as error:
                await self.stop()
                if isinstance(error, TimeoutError):
                    raise Refusal(422, f"It took over {seconds:g} s, the limit.") from None
                if isinstance(error, ValueError | OSError):
                    raise Refusal(422, "The process that worked on it has crashed.") from None
                raise
        if reply.error is not None:
            raise Refusal(409 if reply.lacks_device else 422, reply.error)
        return reply.answer

    async def _exchange(self, order: Order, on_progress: Callable[[Progress], None]) -> Reply:
        process = await self.start()
        assert process.stdin and process.stdout
        process.stdin.write(f"{worker.encode(order)}\n".encode())
        while True:
            reply = msgspec.convert(json.loads(await process.stdout.readline()), Reply)
            if reply.progress is None:
                return reply
            on_progress(reply.progress)
