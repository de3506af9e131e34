"""Reducers of several values, written as users write them."""

from tvm import te, tirx

CHOICES = {
    # A NaN takes the place of the total, and the next term takes the NaN's.
    "tutorial": lambda a, b: a[1] >= b[1],
    "skips NaN": lambda a, b: tirx.Not(b[1] > a[1]),
    "last least": lambda a, b: a[1] < b[1],
    "first NaN": lambda a, b: tirx.any(te.isnan(a[1]), a[1] >= b[1]),
    "later index": lambda a, b: tirx.any(a[1] > b[1], tirx.all(a[1] == b[1], a[0] > b[0])),
}


def chosen(keeps_total, shape, start=float("-inf"), index=lambda k: k):
    """The index and the value of each row's best term."""
    x, k = te.placeholder(shape, name="X"), te.reduce_axis((0, shape[1]), "k")
    keep = te.comm_reducer(
        lambda a, b: tuple(tirx.Select(keeps_total(a, b), a[n], b[n]) for n in (0, 1)),
        lambda at, value: (tirx.const(-1, at), tirx.const(start, value)),
    )
    return [x, *te.compute(shape[:1], lambda i: keep((index(k), x[i, k]), k), "best")]


def chan(a, b):
    count, step = a[0] + b[0], b[1] - a[1]
    return count, a[1] + step * b[0] / count, a[2] + b[2] + step * step * a[0] * b[0] / count


def one_at_a_time(a, b):
    mean = a[1] + (b[1] - a[1]) / (a[0] + 1)
    return a[0] + 1, mean, a[2] + (b[1] - a[1]) * (b[1] - mean)


def welford(shape, update=chan):
    """Each row's count, mean and sum of squared deviations."""
    x, k = te.placeholder(shape, name="X"), te.reduce_axis((0, shape[1]), "k")
    zero, one = tirx.const(0, "float32"), tirx.const(1, "float32")
    fold = te.comm_reducer(update, lambda *types: (zero, zero, zero))
    return [x, *te.compute(shape[:1], lambda i: fold((one, x[i, k], zero), k), "moments")]


def welford_of_rows(N, M):
    return welford((N, M))


def min_and_max(shape):
    x, k = te.placeholder(shape, name="X"), te.reduce_axis((0, shape[1]), "k")
    both = te.comm_reducer(
        lambda a, b: (tirx.Min(a[0], b[0]), tirx.Max(a[1], b[1])),
        lambda low, high: (te.max_value(low), te.min_value(high)),
    )
    return [x, *te.compute(shape[:1], lambda i: both((x[i, k], x[i, k]), k), "ends")]
