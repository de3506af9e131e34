"""The rewrites, by the names that logs keep."""

from __future__ import annotations

from collections.abc import Callable

from searchpolicy.ir.definition.graph import Definition, Op

from .dead_tiles import dead_tiles
from .one_pass import one_pass
from .online_softmax import online_softmax
from .selection import select_best
from .symmetric import symmetric
from .tuples import separate, welford
from .winograd import winograd

# Takes the op to rewrite and the step's options, which a log may have damaged. Gives a definition
# with the same arguments, or raises ScheduleError. A released name must keep giving the same ops.
Rewriter = Callable[[Definition, Op, tuple[int, ...]], Definition]

REWRITES: dict[str, Rewriter] = {
    "separate": separate,
    "welford": welford,
    "select_best": select_best,
    "one_pass": one_pass,
    "online_softmax": online_softmax,
    "dead_tiles": dead_tiles,
    "symmetric": symmetric,
    "winograd": winograd,
}
# The only ones that may follow a rewrite which left dead points. Others could come to read those.
MINDING_DEAD_POINTS = ("dead_tiles", "symmetric")
