"""Export a function of tensors, build it, and compare it with PyTorch."""

from collections import Counter

import numpy as np
import pytest

import searchpolicy as sp
from measure.arrays import numpy_type
from searchpolicy.graph.points import operators_at, solved
from searchpolicy.ir.definition.dims import dims_of
from searchpolicy.ir.reference.evaluator import evaluate

torch = pytest.importorskip("torch")
_arrays = pytest.importorskip("searchpolicy.graph.frontends.torch.arrays")
as_array, as_tensor = _arrays.as_array, _arrays.as_tensor
UNTUNED = {"on_miss": "default", "verbose": 0}


def exported(function, *inputs, **options):
    class Module(torch.nn.Module):
        def forward(self, *args):
            return function(*args)

    if "dynamic_shapes" in options:
        options["dynamic_shapes"] = (options["dynamic_shapes"],)
    return torch.export.export(Module(), inputs, **options)


def outputs_of(built, inputs, like):
    built(*inputs, *(outputs := [torch.empty(y.shape, dtype=y.dtype) for y in like]))
    return outputs


def assert_like_torch(function, *inputs, **tolerances):
    wanted = [y for y in function(*inputs) if y is not None]
    built = sp.import_model(exported(function, *inputs)).build(**UNTUNED)
    assert built.facts()["verified"]
    torch.testing.assert_close(
        outputs_of(built, inputs, wanted), wanted, equal_nan=True, **tolerances
    )


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def evaluated(model, inputs):
    """What a model's graph of operators gives, by NumPy. It is far quicker than a build."""
    graph, arrays = model.operators, [as_array(x) for x in inputs]
    if graph.sizing:
        pairs = zip(graph.inputs, arrays, strict=True)
        sizes = [each for t, x in pairs for each in zip(dims_of(t), x.shape, strict=True)]
        graph = operators_at(graph, solved(graph.sizing, sizes))
    values = {**graph.constants, **dict(zip(graph.inputs, filter(np.size, arrays), strict=True))}
    for layer in graph.layers:
        definition = layer.dag.written
        inner = dict(zip(definition.arguments, layer.arguments, strict=True))
        given = {tensor: values[inner[tensor]] for tensor in definition.inputs}
        for tensor, found in evaluate(definition, given, np.random.default_rng(0)).items():
            values[inner[tensor]] = found.data.astype(numpy_type(tensor.dtype)).reshape(
                tensor.shape
            )
    return [as_tensor(np.array(values[tensor], order="C")) for tensor in graph.outputs]


def kinds(model):
    """How many layers of each kind a model has after the passes. Cases count as one."""
    last = {layer.outputs[0]: layer.name for layer in model.graph.layers}
    return Counter(name.split("_")[0] for name in last.values())
