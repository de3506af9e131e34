"""What a worker can be asked to do."""

from __future__ import annotations

import functools
import json
import os
import resource
import socket
import time
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from . import checking, compiler, host, timing
from .outcome import Failure, MeasureErrorNo

# A worker that has grown by this much since its first job is replaced, for LLVM keeps memory.
_GROWTH_KILOBYTES = 150_000

_load_cases = functools.lru_cache(maxsize=1)(checking.load_cases)


def build(ir: str, target: dict[str, Any], stem: str, link: bool) -> dict[str, Any]:
    module = compiler.compile_function(tvm.ir.load_json(ir), target, checks_arguments=False)
    if link:
        return {"path": str(compiler.save_loadable(module, Path(stem)))}
    module.write_to_file(f"{stem}.o")
    return {"path": f"{stem}.o"}


def start_threads(threads: int) -> dict[str, Any]:
    host.prepare_thread_pool(min(threads, host.default_threads()))  # More would only spin.
    tvm_ffi.get_global_func("runtime.NumThreads")()  # Starts the pool.
    host.avoid_pinned_threads()
    return {}


def _timer(path: str, limit: float) -> timing.Timer:
    try:
        if path.endswith(".so"):
            return timing.Timer(tvm_ffi.load_module(path, keep_module_alive=False), limit)
        return timing.Timer(tvm.runtime.load_module(path), limit)
    except Exception as error:
        raise Failure(MeasureErrorNo.COMPILE_DEVICE, str(error)) from error


def run(
    path: str,
    cases: str,
    limit: float,
    timeout: float,
    best: float,
    fixed: dict[str, Any] | None,
    anchor: str,
) -> dict[str, Any]:
    """Check, then time: as `fixed` says, or else in turns with `anchor`, as long as it deserves."""
    timer, loaded = _timer(path, limit), _load_cases(cases)
    first = min(case.check(timer.once) for case in loaded)
    if fixed is not None:
        return {"costs": timer.evaluate(loaded[-1].tensors, timeout, **fixed)}
    beside = _load_anchor(anchor, timeout) if anchor else None
    seconds, anchor_seconds = timer.typical(loaded[-1].tensors, first, best, beside)
    return {"costs": [seconds], "anchor_seconds": anchor_seconds}


_load_anchor = functools.lru_cache(maxsize=1)(_timer)


def race(paths: list[str], cases: str, limit: float, seconds: float) -> dict[str, Any]:
    timers = [_timer(path, limit) for path in paths]
    return {"samples": timing.interleaved(timers, _load_cases(cases)[-1].tensors, seconds)}


def capture(path: str, cases: str, limit: float, output: str) -> dict[str, Any]:
    """Save the outputs of each case as bytes."""
    timer, costs = _timer(path, limit), []
    arrays: dict[str, Any] = {}
    for number, case in enumerate(_load_cases(cases, aligned=True)):
        costs.append(case.check(timer.once))
        outputs = [(n, a) for n, a in enumerate(case.arrays) if a.parameter.is_output]
        arrays |= {f"{number}.{n}": array.bytes for n, array in outputs}
    np.savez(output, **arrays)
    first = min(costs)
    seconds = timer.typical(case.tensors, first, first, None)[0] if first < 0.05 else first
    return {"costs": [seconds], "path": output}


_JOBS: dict[str, Any] = {job.__name__: job for job in (build, start_threads, run, race, capture)}


def serve(channel: socket.socket) -> None:
    def send(message: dict[str, Any]) -> None:
        channel.sendall(json.dumps(message).encode() + b"\n")

    send({"pid": os.getpid()})
    baseline = 0
    for line in channel.makefile("rb"):
        request, start = json.loads(line), time.perf_counter()
        job = request.pop("job")
        try:
            reply = _JOBS[job](**request)
        except Failure as failure:
            reply = {"error": failure.error, "message": str(failure)}
        except Exception as error:
            kind = MeasureErrorNo.COMPILE_HOST if job == "build" else MeasureErrorNo.RUNTIME_DEVICE
            reply = {"error": kind, "message": f"{type(error).__name__}: {error}"[-2000:]}
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        baseline = baseline or (peak if job != "start_threads" else 0)
        grown = bool(baseline) and peak - baseline > _GROWTH_KILOBYTES
        send({**reply, "seconds": time.perf_counter() - start, "retire": grown})
