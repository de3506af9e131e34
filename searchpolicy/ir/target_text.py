"""Targets as the option strings that Ansor's users write and its logs hold. Needs no TVM."""

from __future__ import annotations

import functools
import json
import shlex

from measure.cpu_features import ARM, X86
from measure.messages import TargetConfig
from searchpolicy.support.errors import TargetError

_LISTS = frozenset({"keys", "mattr", "libs", "cl-opt"})
_TEXTS = frozenset({"mcpu", "model", "arch", "device", "mtriple"})
_GONE = frozenset({"link-params", "unpacked-api", "interface-api", "executor", "runtime"})
_ALIASES = {"cpu": "llvm", "gpu": "cuda"}
_LONGEST_TARGET = 8192
# The options that decide which instructions a kernel may use.
IDENTITY = ("kind", "mtriple", "mcpu", "mattr", "arch")
# The instruction sets that decide which schedules there are.
VECTOR_FEATURES = (
    "avx", "avx2", "fma", "avx512f", "avx512bw", "avx512vl", "avx512vnni", "avx512bf16", "avxvnni",
    "sve",
)  # fmt: skip
_INCIDENTAL = frozenset(f"-{name}" for name in {*X86, *ARM} - {*VECTOR_FEATURES, "dotprod", "bf16"})


def parse_target(text: str) -> TargetConfig:
    """`"llvm -mcpu=x"`, a tag or JSON, as the dict that TVM takes."""
    if len(text) > _LONGEST_TARGET:
        raise TargetError(f"A target may have at most {_LONGEST_TARGET} characters.")
    try:
        if text.lstrip().startswith("{"):
            return dict(json.loads(text))
        kind, *options = shlex.split(text)
    except (ValueError, RecursionError) as error:
        raise TargetError(f"Cannot read the target {text!r:.80}. Try 'llvm'.") from error
    name = kind.lower()
    config: TargetConfig = {"tag": kind} if "/" in kind else {"kind": _ALIASES.get(name, name)}
    while options:
        option = options.pop(0)
        if not option.startswith("-"):
            raise TargetError(
                f"In the target {text!r:.80}, expected -name=value at {option!r:.40}."
            )
        name, has_value, value = option.lstrip("-").partition("=")
        if not has_value:
            value = options.pop(0) if options and not options[0].startswith("-") else "1"
        if name in _LISTS:
            config[name] = [item for item in value.split(",") if item]
        elif name not in _GONE:
            numeric = value.isdecimal() and len(value) < 19 and name not in _TEXTS
            config[name] = int(value) if numeric else value
    return config


def format_target(config: TargetConfig) -> str:
    """The option string, as Ansor wrote it: `keys` first, and no host."""
    words = [str(config["kind"])]
    for name in sorted(config, key=lambda name: (name != "keys", name)):
        value = config[name]
        if name in ("kind", "tag", "host") or name.startswith("feature."):
            continue
        if isinstance(value, str | int | float):
            text = str(int(value) if isinstance(value, bool) else value)
        else:
            text = ",".join(map(str, value))
        if text:
            words.append(f"-{name}={shlex.quote(text)}")
    return " ".join(words)


def identity_of(config: TargetConfig) -> TargetConfig:
    """The options by which stored work is found.

    Turning off an instruction set that no schedule depends on makes no other target of it.
    """
    kept = {key: value for key, value in config.items() if key in IDENTITY and key != "mattr"}
    changes = [change for change in config.get("mattr", ()) if change not in _INCIDENTAL]
    return {**kept, "mattr": changes} if changes else kept


@functools.lru_cache(maxsize=256)
def identity_text(text: str) -> str:
    """An option string, with only the options of `identity_of`."""
    return format_target(identity_of(parse_target(text)))


def target_kind(text: str) -> str:
    return text.strip().partition(" ")[0]
