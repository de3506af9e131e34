"""One record as one line: Ansor's format, with our additions under the key "x"."""

from __future__ import annotations

import json
import math
from typing import Any

from ..errors import LogError, ScheduleError
from ..schedule.state_object import StateObject
from ..schedule.steps import step_from_json
from .record import LoggedTask, MeasureInput, MeasureResult, Record

VERSION = 1
LONGEST_LINE = 1 << 20
LONGEST_MESSAGE = 1000
CONFIRMED_MARK = '"confirmed"'


def _short(number: float) -> float:
    return float(f"{number:.6g}")


def dump_record_to_string(inp: MeasureInput, res: MeasureResult) -> str:
    task = LoggedTask.of(inp.task)
    described = [
        task.workload_key,
        task.target_text,
        task.hardware_values,
        task.host_text,
        task.layout_rewrite_option,
        task.task_input_names,
    ]
    extra = {
        "definition": task.definition_hash,
        "device": res.device,
        "threads": task.threads,
        "cache": res.cache,
        "check": res.check,
        "error": res.error_msg[-LONGEST_MESSAGE:],
        "confirmed": res.confirmed,
        "estimate": res.estimate,
        "resources": res.resources,
    }
    line = {
        "i": [described, [[], [step.to_json() for step in inp.state.transform_steps]]],
        "r": [
            list(map(_short, res.costs)),
            int(res.error_no),
            _short(res.all_cost),
            int(res.timestamp),
        ],
        "v": f"sp{VERSION}",
        "x": {key: value for key, value in extra.items() if value},
    }
    return json.dumps(line) + "\n"


def _typed(value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        raise TypeError(f"{value!r:.40} is not a {kinds[0].__name__}")
    return value


def load_record_from_string(record: str) -> Record:
    if len(record) > LONGEST_LINE:
        raise LogError(f"it is longer than {LONGEST_LINE} characters")
    try:
        line = _typed(json.loads(record), dict)
        version = str(line.get("v", ""))
        if version.startswith("sp") and int(version[2:]) > VERSION:
            raise LogError(f"its format, {version}, is newer than this searchpolicy. Upgrade it")
        return _record(line)
    except LogError:
        raise
    except json.JSONDecodeError as error:
        raise LogError(f"it is not JSON ({error.msg.lower()})") from None
    except ScheduleError as error:
        raise LogError(str(error).rstrip(".")) from None
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError) as error:
        raise LogError(f"it is not a tuning record ({type(error).__name__}: {error})") from None


def _record(line: dict[str, Any]) -> Record:
    described, (_, steps) = line["i"]
    # Ansor's versions differ only in how many of these they have.
    defaults: list[Any] = [0, 0, [], "", 0, []]
    key, target, hardware, host, layout, inputs = list(described) + defaults[len(described) :]
    if len(hardware) not in (0, 8):
        raise ValueError("the hardware takes eight numbers")
    extra = _typed(line.get("x", {}), dict)
    task = LoggedTask(
        _typed(key, str),
        _typed(target, str).strip(),
        tuple(_typed(value, int) for value in hardware),
        _typed(host, str),
        _typed(layout, int),
        tuple(_typed(name, str) for name in inputs),
        _typed(extra.get("definition", ""), str) or None,
    )
    costs, error_no, all_cost, timestamp = line["r"]
    numbers = [float(_typed(number, float, int)) for number in (*costs, all_cost, timestamp)]
    if not costs or not all(0 <= number < math.inf for number in numbers):
        raise ValueError("times must be finite and not negative")
    result = MeasureResult(
        costs,
        _typed(error_no, int),
        _typed(extra.get("error", ""), str),
        all_cost,
        timestamp,
        check=_typed(extra.get("check", ""), str),
        confirmed=bool(extra.get("confirmed")),
        estimate=bool(extra.get("estimate")),
        resources={
            name: _typed(n, int) for name, n in _typed(extra.get("resources", {}), dict).items()
        },
        device=_typed(extra.get("device", ""), str),
        cache=_typed(extra.get("cache", "hot"), str),
    )
    return MeasureInput(task, StateObject(tuple(map(step_from_json, steps)))), result
