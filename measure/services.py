"""The owner's side of trackers and servers. Each lives in a worker, as long as its object does."""

from __future__ import annotations

from typing import Any

from .local import DeviceLost
from .workers import Message, Worker, scratch_path

LOOPBACK = "127.0.0.1"
_FREE_PORTS = [9000, 10000]
_START_SECONDS = 20


def _ask(worker: Worker, job: str, **arguments: Any) -> Message:
    worker.send(job, **arguments)
    reply = worker.receive(_START_SECONDS) or {
        "message": f"No answer came within {_START_SECONDS} s"
    }
    if "message" in reply or "died" in reply:
        worker.kill()
        raise DeviceLost(reply.get("message", "The worker died"))
    return reply


class Service:
    def __init__(self, job: str, address: str, port: int | None, **arguments: Any) -> None:
        self.worker = Worker()
        ports = _FREE_PORTS if port is None else [port, port + 1]
        self.address, self.port = (
            address,
            int(_ask(self.worker, job, address=address, ports=ports, **arguments)["port"]),
        )

    def stop(self) -> None:
        self.worker.kill()


def start_tracker(address: str = LOOPBACK, port: int | None = None) -> Service:
    return Service("start_tracker", address, port)


def start_server(
    key: str, tracker: tuple[str, int], address: str = LOOPBACK, port: int | None = None
) -> Service:
    return Service(
        "start_server", address, port, key=key, tracker=tracker, folder=str(scratch_path())
    )


def tracker_status(address: str, port: int) -> dict[str, dict[str, Any]]:
    """For each key: the addresses of its `servers`, and how many are `free`."""
    keys: dict[str, dict[str, Any]] = _ask(Worker(), "status", address=address, port=port)["keys"]
    return keys
