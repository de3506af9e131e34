"""A strided transposed convolution as plain ones, which multiply no inserted zeros.

The place `q * stride + r` of the uncropped result gets only the taps `r`, `r + stride` and so on.
Each such phase `r` is a convolution over `q`, and those with as many taps are channels of one.

    Y[o, 2i + k] += X[c, i] * W[c, o, k]   ->   P[(r, o), q] += X[c, q - j] * W[c, o, 2j + r]
                                                Y[o, y] = P[(y % 2, o), y // 2]
"""

from __future__ import annotations

from itertools import product

import numpy as np
from tvm import te, tirx

from searchpolicy.ir.definition.dims import fixed, most

from .stages import Index
from .values import Value, stage
from .windows import Window, Windows, convolve


def has_phases(weight: np.ndarray, windows: Windows) -> bool:
    """Whether it pays and is exact. An infinite weight must not meet the zeros of the padding."""
    is_plain = all(w.dilation == 1 and fixed(w.taps) >= w.stride for w in windows)
    is_strided = any(w.stride > 1 for w in windows)
    return is_plain and is_strided and bool(np.isfinite(weight).all())


def _kinds(w: Window) -> list[range]:
    """The phases with one tap more than the others, if there are any, and then the others."""
    longer = fixed(w.taps) % w.stride
    return [phases for phases in (range(longer), range(longer, w.stride)) if phases]


def _filters(weight: np.ndarray, windows: Windows, kind: tuple[range, ...], groups: int) -> Value:
    """The weights of one kind of phase. Their channels go by group, then phase, then output."""
    grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    filters = []
    for phase in product(*kind):
        taps = (slice(r, None, w.stride) for r, w in zip(phase, windows, strict=True))
        at = (*[slice(None)] * 3, *taps)
        filters.append(np.flip(grouped[at], tuple(range(3, grouped.ndim))))
    return Value(np.stack(filters, 1).reshape(-1, *filters[0].shape[2:]))


def convolve_by_phases(x: Value, weight: np.ndarray, windows: Windows, groups: int) -> Value:
    """The transposed convolution whose result has `count` places, after `before` are cut off."""
    kinds, outputs = [*product(*map(_kinds, windows))], weight.shape[1]
    parts, starts = [], []
    for kind in kinds:
        filters = _filters(weight, windows, kind, groups)
        plain, start = [], []
        for w, taps in zip(windows, map(fixed, filters.shape[2:]), strict=True):
            before = most(taps - 1 - w.before // w.stride, 0)
            after = most((w.before + w.count - 1) // w.stride + 1 - w.size, 0)
            count = before + w.size + after - taps + 1
            plain.append(Window(w.size, count, taps, before=before, after=after))
            start.append(fixed(w.before) - (taps - 1 - fixed(before)) * w.stride)
        parts.append(convolve(x, filters, plain, groups))
        starts.append(start)

    def element(at: Index, *tensors: te.Tensor) -> tirx.Expr:
        group, output = (at[1] // outputs, at[1] % outputs) if groups > 1 else (0, at[1])
        chosen = None
        for kind, start, part in zip(kinds, starts, tensors, strict=True):
            channel, places, tests = group, [], []
            for i, first, phases, w in zip(at[2:], start, kind, windows, strict=True):
                r = (i + first) % w.stride
                channel = channel * len(phases) + (r - phases.start) % len(phases)
                places.append((i + first) // w.stride)
                tests += [r >= phases.start] if phases.start else []
            read = part(at[0], channel * outputs + output, *places)
            chosen = tirx.Select(tirx.all(*tests), read, chosen) if tests else read
        return chosen

    shape = [x.shape[0], groups * outputs, *(w.count for w in windows)]
    return stage("interleave", shape, element, *parts)
