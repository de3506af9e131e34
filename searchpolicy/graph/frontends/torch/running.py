"""Run torch's graphs on the CPU, with other functions in the place of some."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import Argument, Target
from torch.overrides import TorchFunctionMode

from searchpolicy.support.errors import DefinitionError, UsageError

Args = tuple[Argument, ...]
Kwargs = dict[str, Argument]
Function = Callable[..., object]
Table = dict[Function, Function]
aten = torch.ops.aten


class Replacing(TorchFunctionMode):
    """Inside it, a call of one of the table's keys goes to its value."""

    def __init__(self, table: Table) -> None:
        super().__init__()
        self._table = table

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        return self._table.get(func, func)(*args, **(kwargs or {}))


def _on_cpu(argument: Argument) -> Argument:
    return torch.device("cpu") if isinstance(argument, torch.device) else argument


class OnCpu(fx.Interpreter):
    """Runs a graph on the CPU. `settle` is applied to each argument of each call."""

    def __init__(
        self,
        module: torch.nn.Module,
        graph: fx.Graph | None = None,
        settle: Callable[[Argument], Argument] = lambda argument: argument,
    ) -> None:
        super().__init__(module, graph=graph)
        self._settle, self.extra_traceback = settle, False

    def get_attr(self, target: Target, args: Args, kwargs: Kwargs) -> object:
        found = super().get_attr(target, args, kwargs)
        return OnCpu(found).run if isinstance(found, fx.GraphModule) else found

    def call_function(self, target: Target, args: Args, kwargs: Kwargs) -> object:
        if target is aten._assert_tensor_metadata.default:  # It names the example's device.
            return None
        if target is aten._assert_scalar.default:
            if isinstance(args[0], bool) or not has_free_unbacked_symbols(args[0]):
                if not args[0]:
                    raise UsageError(
                        f"The program was not exported for these sizes. {args[1]:.300}"
                    )
                return None
        if isinstance(target, torch._ops.HigherOrderOperator):
            return _inlined(target.name(), args)
        args, kwargs = fx.node.map_aggregate((args, kwargs), lambda x: self._settle(_on_cpu(x)))
        return target(*args, **kwargs)


def _inlined(name: str, args: Args) -> object:
    if name == "cond" and isinstance(args[0], bool):
        return args[1 if args[0] else 2](*args[3])
    if name == "wrap_with_set_grad_enabled":
        return args[1](*args[2:])
    if name == "wrap_with_autocast":
        with torch.autocast(*args[:4]):
            return args[4](*args[5:])
    raise DefinitionError(
        f"The model has the operator {name}, which is not supported. There can be no loop, and "
        "no branch that depends on data or on a size that varies."
    )


@contextmanager
def on_half_the_threads() -> Iterator[None]:
    """Workers compile while the source runs, and torch's threads would spin for want of cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads // 2, 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
