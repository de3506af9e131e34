"""The requests and the answers, from which the OpenAPI page is made."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

from searchpolicy.support.units import parse_seconds

from . import limits
from .stored import State

Word = Annotated[str, Field(min_length=1, max_length=200)]
Size = Annotated[StrictInt, Field(ge=0, lt=2**31)]
Shape = Annotated[list[Size | Word], Field(max_length=32)] | Word


def _base64(size: int, description: str) -> str | None:
    return Field(None, min_length=4, max_length=-(-size // 3) * 4, description=description)


class JobRequest(BaseModel):
    """What to tune, and for how long. Give exactly one of `workload`, `primfunc` and `onnx`."""

    model_config = ConfigDict(
        extra="forbid",
        json_schema_extra={
            "examples": [{"workload": "matmul", "shape": [64, 64, 64], "trials": 8}],
        },
    )

    workload: Word | None = Field(None, description="A built-in workload's name")
    shape: Shape | None = Field(None, description="Its arguments, as a list or as `64,64,64`")
    dtype: Word | None = None
    primfunc: str | None = Field(
        None,
        max_length=limits.LARGEST_PRIMFUNC,
        description="`tvm.ir.save_json` of a PrimFunc, or of an array of te tensors",
    )
    onnx: str | None = _base64(limits.LARGEST_MODEL, "A model with its weights, in base64")
    input_shapes: dict[Word, Shape] = Field({}, max_length=256, description="For a model")
    sizes: dict[Word, tuple[Size, Size]] = Field(
        {}, max_length=16, description="For a model: the least and most of each size that varies"
    )
    samples: str | None = _base64(limits.LARGEST_SAMPLES, "A model's inputs: an .npz in base64")
    name: Word | None = Field(None, description="What lists and reports call the job")
    target: str = Field("llvm", min_length=1, max_length=1000)
    key: str | None = Field(
        None, pattern="^[!-~]{1,200}$", description="Time on these devices of the server's tracker"
    )
    threads: StrictInt | None = Field(None, ge=1, le=1024)
    constants: list[Word] = Field([], max_length=64, description="Inputs to pack ahead of time")
    cache: Literal["hot", "cold"] | None = None
    time_budget: float | None = Field(
        None, gt=0, le=limits.LONGEST_BUDGET, description="Seconds. With no budget, about 30."
    )
    trials: StrictInt | None = Field(None, ge=1, le=limits.MOST_TRIALS)
    seed: StrictInt | None = Field(None, ge=0, lt=2**63)
    retune: bool = Field(False, description="Search on, even if a finished job is an answer")

    @field_validator("time_budget", mode="before")
    @classmethod
    def _as_people_write_it(cls, given: object) -> object:
        return parse_seconds(given) if isinstance(given, str) else given

    @model_validator(mode="after")
    def _has_one_definition(self) -> Self:
        if sum(given is not None for given in (self.workload, self.primfunc, self.onnx)) != 1:
            raise ValueError("Give exactly one of workload, primfunc and onnx")
        if not self.workload and (self.shape is not None or self.dtype):
            raise ValueError("shape and dtype are for a built-in workload")
        if self.constants if self.onnx else self.input_shapes or self.sizes or self.samples:
            raise ValueError(
                "input_shapes, sizes and samples are for a model, and constants are not"
            )
        return self


class Job(BaseModel):
    """A request that was accepted, and how far it has come."""

    id: str
    state: State
    name: str
    kind: Literal["workload", "primfunc", "onnx"]
    definition: str = Field(description="The hash by which `/best` finds its schedules")
    target: str = Field(description="Completed with the facts of the device")
    threads: int
    device: str
    time_budget: float | None
    trials: int | None = Field(description="The budget. `progress` has how many were made.")
    created: float
    progress: dict[str, object] = Field(description="`trials`, `elapsed_s` and `best_s` so far")
    result: dict[str, object] | None = Field(description="With the keys of `tune --json`")
    error: str | None


class Best(BaseModel):
    """The best checked schedule that the service knows for a definition."""

    definition: str
    target: str
    threads: int
    device: str
    cache: str
    measured: bool
    best_s: float | None = Field(description="Null for an estimate")
    estimate_s: float | None
    check: str
    job: str
    record: str = Field(description="A line of a tuning log")


class Problem(BaseModel):
    detail: str


class Refusal(Exception):
    """A request that is not served, with its HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
