"""Submission: from a job's settings and uploads to what it tunes, and where. This needs TVM."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import tvm
from tvm import te, tirx

from measure import host
from searchpolicy.graph.frontends.onnx.file import load_onnx
from searchpolicy.graph.models.model import Model, import_model
from searchpolicy.ir.definition.dims import dims_of
from searchpolicy.ir.target import Target, require_supported
from searchpolicy.ir.target_text import IDENTITY, parse_target
from searchpolicy.support.errors import (
    DefinitionError,
    TargetError,
    UsageError,
    last_line,
    suggestion,
)
from searchpolicy.tasks.compute_dag import ComputeDAG
from searchpolicy.tasks.device import Device
from searchpolicy.trials.checker import require_memory
from searchpolicy.trials.runners.base import ProgramRunner
from searchpolicy.trials.runners.cluster import Cluster
from searchpolicy.trials.runners.local import LocalRunner
from searchpolicy.tuning.operators import Operator
from searchpolicy.tuning.placement import Placement
from searchpolicy.workloads import BUILT_IN
from searchpolicy.workloads.arguments import bound_arguments

from .files import UPLOADS
from .stored import Devices, Facts, Settings

# Others, such as LLVM's own flags, could name files.
_TARGET_OPTIONS = (
    *IDENTITY, "tag", "keys", "model", "num-cores", "mfloat-abi", "mabi", "max_num_threads",
    "max_threads_per_block", "max_shared_memory_per_block", "thread_warp_size",
)  # fmt: skip


connect = functools.cache(Cluster)  # One connection serves all of a worker's orders.


class Submission:
    """A job's `settings`, and the `folder` of its uploads, on the server's `devices`."""

    def __init__(self, settings: Settings, folder: Path, devices: Devices) -> None:
        self.settings, self.folder, self._devices = settings, folder, devices
        self.is_model = self._file("onnx").exists()

    def _file(self, field: str) -> Path:
        return self.folder / UPLOADS[field]

    @cached_property
    def target(self) -> Target:
        if refused := parse_target(self.settings.target).keys() - _TARGET_OPTIONS:
            raise TargetError(f"The service takes no target with the option {min(refused)!r:.80}.")
        require_supported(target := Target(self.settings.target))
        return target

    @cached_property
    def placement(self) -> Placement:
        devices, key = self._devices, self.settings.key
        if key and not devices.tracker:
            raise UsageError("A key needs a server that was started with --tracker.")
        cluster = connect(devices.cluster) if devices.cluster else None
        return Placement("local", cluster, devices.tracker, key, may_estimate=True)

    @cached_property
    def runner(self) -> ProgramRunner:
        return self.placement.make_runner(self.settings.cache, self.target)

    @cached_property
    def device(self) -> Device:
        """The device that will time the job, with the target as that completes it."""
        threads = self.settings.threads
        if type(self.runner) is LocalRunner and (threads or 0) > host.default_threads():
            raise UsageError(f"The server has {host.default_threads()} threads, not {threads}.")
        return self.runner.complete(Device.of(self.target, threads))

    @cached_property
    def model(self) -> Model:
        samples = self._file("samples") if self._file("samples").exists() else None
        proto = load_onnx(str(self._file("onnx")))
        shapes, sizes = self.settings.input_shapes, self.settings.sizes or None
        return import_model(proto, shapes, samples, verbose=0, sizes=sizes)

    @cached_property
    def operator(self) -> Operator:
        """The uploaded definition, or the built-in one, which has a workload key."""
        settings, name, key = self.settings, str(self.settings.workload), None
        if self._file("primfunc").exists():
            definition = _definition(self._file("primfunc").read_text("utf-8"))
        elif name in BUILT_IN:
            shape = settings.shape
            text = shape if isinstance(shape, str | None) else json.dumps(shape)
            bound = bound_arguments(name, BUILT_IN[name], text, settings.dtype)
            key = json.dumps([name, *bound.args, *bound.kwargs.values()])
            definition = BUILT_IN[name](*bound.args, **bound.kwargs)
        else:
            raise UsageError(
                f"The service has no workload {name!r}. {suggestion(name, BUILT_IN)} It runs no "
                "Python file: send your own operator as a primfunc."
            )
        return Operator(ComputeDAG(definition), key, settings.name or "", settings.constants)

    def names(self) -> dict[str, str]:
        """The names by which schedules are stored. A target that is given whole needs no device."""
        target = self.device.target_text if self.target.was_open else self.target.text
        definition = self.operator.dag.definition_hash if self.settings.workload else ""
        return {"definition": definition, "target": target}

    def facts(self) -> Facts:
        manner: list[object]
        if self.is_model:
            shapes = str([dims_of(tensor) for tensor in self.model.graph.inputs])
            if self.model.sizes:
                shapes += str(sorted(self.settings.sizes.items()))
            definition = _digest(self._file("onnx").read_bytes() + shapes.encode())
            name, manner = "model", [self.settings.cache]
        else:
            require_memory(self.operator.dag.definition)
            task = self.operator.task(self.device)
            definition, name = task.definition_hash, _label(self.operator)
            manner = [task.cache, sorted(task.constants)]
        device = self.device
        place = [device.target_text, device.threads, device.name]
        return Facts(
            kind="onnx" if self.is_model else "workload" if self.operator.key else "primfunc",
            definition=definition,
            target=device.target_text,
            threads=device.threads,
            device=device.name,
            name=name,
            identity=_digest(json.dumps([definition, *place, *manner]).encode()),
        )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _label(operator: Operator) -> str:
    """A built-in operator's call, or else the name and the shape of its last output."""
    if operator.key:
        name, *arguments = json.loads(operator.key)
        return f"{name}({', '.join(map(str, arguments))})"
    output = operator.dag.definition.outputs[-1]
    return f"{output.name:.150} {'x'.join(map(str, output.shape))}"


def _definition(text: str) -> tirx.PrimFunc | list[te.Tensor]:
    try:
        found = tvm.ir.load_json(text.lstrip("\ufeff"))
    except Exception as error:
        why = last_line(error).rstrip(".")
        raise DefinitionError(f"The primfunc is not from tvm.ir.save_json: {why:.200}.") from None
    if isinstance(found, tvm.IRModule) and len(found.functions) == 1:
        (found,) = found.functions.values()
    is_te = isinstance(found, Sequence) and all(isinstance(part, te.Tensor) for part in found)
    if not is_te and not isinstance(found, tirx.PrimFunc):
        kind = type(found).__name__
        raise DefinitionError(f"The primfunc is a {kind}, not a PrimFunc or a list of te tensors.")
    if "pragma_import" in tvm.ir.save_json(found):
        raise DefinitionError("The primfunc imports other code, which the service does not allow.")
    return [*found] if is_te else found
