"""Hold ONNX models whose sizes vary against ONNX Runtime, with nothing built."""

import itertools

import numpy as np
from onnx_text import parsed

from measure.arrays import numpy_type
from searchpolicy.graph.frontends.importing import operators_of
from searchpolicy.graph.frontends.shapes import as_shape
from searchpolicy.graph.points import admits, operators_at, tensor_at
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.ir.reference.evaluator import evaluate


def model_of(inputs, nodes, outputs="y", constants="", opset=21):
    """A model whose outputs have no declared types."""
    model = parsed(f"({inputs}) => () {constants and f'<{constants}>'} {{ {nodes} }}", opset)
    for name in outputs.split():
        model.graph.output.add(name=name)
    return model


def imported(model, sizes, shapes=None, samples=None):
    """The graph of operators, and the source."""
    sizing = Sizing.of(sizes, may_be_empty=True)
    shapes = {name: as_shape(name, shape, sizing) for name, shape in (shapes or {}).items()}
    return operators_of(model, shapes, samples or {}, sizing)


def evaluated(graph, point, inputs):
    """The outputs of a graph of operators, by the reference evaluator."""
    fixed, rng = operators_at(graph, point), np.random.default_rng(0)
    values = dict(zip(fixed.inputs, (x for x in inputs if x.size), strict=True))
    values |= fixed.constants
    for layer in fixed.layers:
        definition = layer.dag.definition
        seen = dict(zip(definition.arguments, layer.arguments, strict=True))
        given = {tensor: values[seen[tensor]] for tensor in definition.inputs}
        for tensor, found in evaluate(definition, given, rng).items():
            values[seen[tensor]] = found.data.astype(numpy_type(tensor.dtype)).reshape(tensor.shape)
    results = (values[tensor] for tensor in fixed.outputs)
    outputs = (tensor_at(tensor, point) for tensor in graph.outputs)
    return [next(results) if t.size else np.empty(t.shape, t.dtype) for t in outputs]


def some_points(sizing):
    """The least sizes, the greatest that go together, and some between."""
    ranges = [sizing[name] for name in sizing.sizes]
    corners = itertools.product(*((each.high, each.low) for each in ranges))
    between = [min(each.low + n + 1, each.high) for n, each in enumerate(ranges)]
    points = [dict(zip(sizing.sizes, values, strict=True)) for values in (*corners, between)]
    points = [point for point in points if admits(sizing, point)]
    return [points[0], *points[-2:]]


def assert_as_onnx_runtime(model, sizes, shapes=None, samples=None, points=None, **makers):
    """Returns the graph. `makers` give an input's data from its shape and the point."""
    graph, source = imported(model, sizes, shapes, samples)
    rng, run = np.random.default_rng(0), source.run
    for point in points or some_points(graph.sizing):
        inputs = []
        for tensor in (tensor_at(each, point) for each in graph.inputs):
            data = rng.normal(size=tensor.shape)
            data = data if "float" in tensor.dtype else data > -0.5
            data = makers[tensor.name](tensor.shape, point) if tensor.name in makers else data
            inputs.append(np.array(np.broadcast_to(data, tensor.shape), tensor.dtype))
        pairs = zip(graph.outputs, evaluated(graph, point, inputs), run(inputs), strict=True)
        for tensor, got, right in pairs:
            tolerance = 2e-2 if tensor.dtype == "float16" else 1e-4
            words = f"{tensor.name} at {point}"
            np.testing.assert_allclose(got, right, tolerance, tolerance, err_msg=words, strict=True)
    return graph
