"""Targets for TVM, from every spelling that users have."""

from __future__ import annotations

import functools
import platform
from collections.abc import Mapping
from typing import Any

import tvm
from tvm.target import codegen

from .errors import TargetError, last_line, suggestion
from .target_text import format_target, parse_target

# The options that decide which instructions a kernel may use.
_IDENTITY = ("kind", "mtriple", "mcpu", "mattr", "arch")
# Instruction sets that a virtual machine may hide from a CPU model that has them.
_MASKABLE = ("avx", "avx2", "fma", "avx512f")
_VECTOR_FEATURES = (*_MASKABLE, "avx512bw", "avx512vl", "avx512vnni", "avx512bf16", "sve")


class Target(tvm.target.Target):
    """A `tvm.target.Target` from a Target, a dict, a tag or a string like `"llvm -mcpu=znver4"`.

    An llvm target that names no CPU, triple or features means this machine's CPU.
    """

    def __init__(self, target: Any = "llvm", host: Any = None) -> None:
        config = _config(target)
        if host is not None:
            config["host"] = _config(host)
        try:
            super().__init__(config)
        except (ValueError, TypeError, RuntimeError) as error:
            raise TargetError(
                f"The target {target!r:.200} is not valid: {last_line(error)}"
            ) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Target, (self.config,)

    @property
    def config(self) -> dict[str, Any]:
        plain: dict[str, Any] = _plain(self.export())
        return plain

    @property
    def text(self) -> str:
        """The option string that logs hold."""
        return format_target(self.config)

    def matches(self, logged: str) -> bool:
        """Whether a schedule logged for the target `logged` was tuned for this one."""
        return _logged_identity(logged) == _identity(self.config)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        items = ((str(key), item) for key, item in value.items())
        return {k: _plain(item) for k, item in items if item != "" and not k.startswith("feature.")}
    if isinstance(value, str):
        return str(value)
    return value if isinstance(value, int | float) else [_plain(item) for item in value]


def _config(target: Any) -> dict[str, Any]:
    if isinstance(target, tvm.target.Target):
        config = _plain(target.export())
        config.pop("tag", None)
    elif isinstance(target, Mapping):
        config = dict(target)
    elif isinstance(target, str):
        config = parse_target(target)
    else:
        raise TargetError(f"A target is a string, a dict or a Target, not {type(target).__name__}.")
    kinds = list(tvm.target.Target.list_kinds())
    if "tag" not in config and config.get("kind") not in kinds:
        kind = str(config.get("kind"))
        raise TargetError(
            f"The target {kind!r:.80} is unknown. {suggestion(kind, ['llvm', 'cuda'])}"
        )
    if config.get("kind") == "llvm":
        if config.get("mtriple") == codegen.llvm_get_system_triple():
            del config["mtriple"]  # TVM adds it to a bare "llvm".
        if config.get("mcpu") == "native" or not {"mcpu", "mattr", "mtriple"} & config.keys():
            config = _this_cpu() | {k: v for k, v in config.items() if k != "mcpu"}
        triple = str(config.get("mtriple") or codegen.llvm_get_system_triple())
        if "mcpu" in config and not codegen.llvm_is_valid_cpu(str(config["mcpu"]), triple):
            raise TargetError(f"LLVM knows no CPU {config['mcpu']!r:.80} for {triple!r:.80}.")
    return dict(config)


@functools.cache
def _cpu_flags() -> frozenset[str]:
    try:
        with open("/proc/cpuinfo") as lines:
            line = next(line for line in lines if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        return frozenset()
    return frozenset(line.replace("_", "").split())


@functools.cache
def _this_cpu() -> dict[str, Any]:
    config = {"kind": "llvm", "mcpu": str(codegen.llvm_get_system_cpu())}
    if not _cpu_flags():
        return config
    model = features(tvm.target.Target(config))
    # LLVM calls a CPU that is newer than itself generic, so the flags have the last word.
    changes = [
        f"{'+' if flag in _cpu_flags() else '-'}{flag}"
        for flag in _MASKABLE
        if (flag in model) != (flag in _cpu_flags())
    ]
    return {**config, "mattr": changes} if changes else config


def _identity(config: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(sorted(v) if isinstance(v := config.get(key), list) else v for key in _IDENTITY)


@functools.lru_cache(maxsize=256)
def _logged_identity(text: str) -> tuple[Any, ...] | None:
    try:
        return _identity(_config(text))
    except TargetError:
        return None


def features(target: tvm.target.Target) -> frozenset[str]:
    """The vector instruction sets that kernels for an llvm target may use."""
    found = {name for name in _VECTOR_FEATURES if codegen.target_has_features(name, target)}
    return frozenset(found)


def architecture(target: Target) -> str:
    triple = target.config.get("mtriple") or platform.machine()
    return str(triple).partition("-")[0].replace("arm64", "aarch64")


def require_cpu(target: Target) -> None:
    if target.kind.name != "llvm":
        raise TargetError(
            f"Only CPUs can be tuned for: use the target 'llvm', not {target.kind.name!r}."
        )


def require_runnable(target: Target) -> None:
    require_cpu(target)
    if architecture(target) != platform.machine().replace("arm64", "aarch64"):
        raise TargetError(
            f"Kernels for {target.text!r} cannot run on this {platform.machine()} CPU."
        )
    if _cpu_flags() and (missing := sorted(features(target) - _cpu_flags())):
        raise TargetError(
            f"Kernels for {target.text!r} cannot run here: this CPU lacks {', '.join(missing)}."
        )
