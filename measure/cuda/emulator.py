"""Run a function's real CUDA C on the CPU, under the address sanitizer. It tells no times."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..outcome import Failure, MeasureErrorNo
from .launch_plan import LaunchPlan

HOW_TO_GET_GXX = "Install g++ 12 or later, with its sanitizers (on Debian: apt install g++)."
_HEADER = Path(__file__).with_name("emulator.h")
_CUDA_HEADERS = (
    "cuda.h",
    "cuda_fp16.h",
    "cuda_bf16.h",
    "mma.h",
    "math_constants.h",
    "sm_61_intrinsics.h",
)
_FLAGS = [
    "-std=c++20", "-O0", "-w", "-fno-strict-aliasing", "-fno-exceptions", "-ffp-contract=off",
    "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all", "-fsigned-char",
]  # fmt: skip
_SHARED = re.compile(r"__shared__ (?:(?:alignas|__align__)\((\d+)\) )?([\w ]+?) (\w+)\[(\d+)\];")
_KERNEL = re.compile(r'extern "C" __global__ void (?:__launch_bounds__\([^)]*\) )?(.*\))( \{|;)')


def find_gxx() -> str | None:
    return shutil.which("g++")


def _as_coroutines(source: str) -> str:
    source = _SHARED.sub(
        lambda m: (
            f"auto* {m[3]} = emu::shared<{m[2]}>(__LINE__, {m[4]}, {m[1] or f'alignof({m[2]})'});"
        ),
        source,
    )
    # Any function that holds a co_ keyword is a coroutine, even one with no barrier.
    return _KERNEL.sub(
        lambda m: f"emu::Thread {m[1]}{m[2]}" + " if (false) co_return;" * (m[2] != ";"), source
    )


def _main(plan: LaunchPlan, arguments: int) -> str:
    lines = [f"emu::start(argv, {arguments}, {{{', '.join(map(str, plan.buffer_bytes))}}});"]
    for launch in plan.launches:
        pointers = ", ".join(f"emu::Pointer{{{number}}}" for number in launch.buffers)
        grid, block = (", ".join(map(str, sizes)) for sizes in (launch.grid, launch.block))
        lines.append(
            f"emu::launch({{{grid}}}, {{{block}}}, [] {{ return {launch.kernel}({pointers}); }});"
        )
    return (
        "int main(int, char** argv) {\n" + "\n".join(lines) + f"\nemu::finish({arguments});\n}}\n"
    )


class EmulatedProgram:
    """`blocks` lists, for each launch, the blocks to run. None runs them all."""

    def __init__(
        self,
        source: str,
        plan: LaunchPlan,
        arguments: int,
        blocks: Sequence[Sequence[int] | None],
        folder: Path,
    ) -> None:
        self._folder = folder
        for name in _CUDA_HEADERS:
            (folder / name).touch()
        for number, chosen in enumerate(blocks):
            if chosen is not None:
                np.array(chosen, np.int32).tofile(folder / f"blocks{number}")
        text = folder / "program.cc"
        text.write_text(_as_coroutines(source) + _main(plan, arguments))
        command = [
            "g++",
            *_FLAGS,
            f"-I{folder}",
            "-include",
            str(_HEADER),
            str(text),
            "-o",
            str(folder / "program"),
        ]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode:
            cause = next(
                (line for line in done.stderr.splitlines() if "error" in line), done.stderr[-300:]
            )
            raise Failure(
                MeasureErrorNo.UNKNOWN_ERROR,
                f"the emulator cannot compile it: {cause.partition('error: ')[2] or cause}",
            )

    def run(self, arguments: Sequence[np.ndarray], descending: bool, timeout: float) -> None:
        """The arguments are arrays of bytes. A missing barrier may show in one order only."""
        for number, data in enumerate(arguments):
            data.tofile(self._folder / f"argument{number}")
        try:
            done = subprocess.run(
                ["./program", "descending" if descending else "ascending"],
                cwd=self._folder,
                env={
                    "PATH": os.defpath,
                    "ASAN_OPTIONS": "detect_leaks=0:symbolize=0:quarantine_size_mb=4",
                },
                capture_output=True,
                text=True,
                errors="replace",
                timeout=timeout,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise Failure(
                MeasureErrorNo.RUN_TIMEOUT, f"the emulator was stopped after {timeout:g} s"
            ) from None
        if done.returncode:
            found = re.search(
                r"(?:AddressSanitizer|runtime error|emulator): (.*?)(?: on address|$)",
                done.stderr,
                re.M,
            )
            cause = found[1] if found else f"status {done.returncode}"
            raise Failure(MeasureErrorNo.RUNTIME_DEVICE, f"on the emulator: {cause}")
        for number, data in enumerate(arguments):
            data[:] = np.fromfile(self._folder / f"argument{number}", np.uint8)
