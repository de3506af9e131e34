"""What the service keeps of a job. The database holds each part as JSON."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

State = Literal["queued", "running", "done", "failed", "cancelled"]
ACTIVE = ("queued", "running")


class Settings(Struct, kw_only=True):
    """A `JobRequest` without its uploads, which are files in the job's folder."""

    workload: str | None = None
    shape: list[int | str] | str | None = None
    dtype: str | None = None
    input_shapes: dict[str, list[int | str] | str] = {}
    sizes: dict[str, tuple[int, int]] = {}
    name: str | None = None
    target: str = "llvm"
    key: str | None = None
    threads: int | None = None
    constants: list[str] = []
    cache: Literal["hot", "cold"] | None = None
    time_budget: float | None = None
    trials: int | None = None
    seed: int | None = None
    retune: bool = False


class Facts(Struct, kw_only=True):
    """What a request comes to. Those of one `identity` differ only in their budgets."""

    kind: Literal["workload", "primfunc", "onnx"]
    definition: str
    target: str
    threads: int
    device: str
    name: str
    identity: str


class StoredJob(Struct):
    """A row of the table `jobs`. `result` has the keys of `tune --json`."""

    id: str
    identity: str
    state: State
    created: float
    request: Settings
    facts: Facts
    progress: dict[str, int | float | None]
    result: dict[str, object] | None
    error: str | None


class Devices(Struct, frozen=True):
    """Where the server may time besides its own machine, as it was told at its start."""

    cluster: str | None = None
    tracker: tuple[str, int] | None = None
