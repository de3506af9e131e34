"""An imported model computes what its own framework does, or is refused."""

import numpy as np
import pytest
from onnx import TensorProto
from small_models import Maker

import searchpolicy as sp

UNTUNED = {"on_miss": "default", "verbose": 0}
TABLE = np.arange(6, dtype="float32").reshape(2, 3)


def test_an_operator_that_relax_converts_wrongly_is_named():
    m = Maker()
    scales = m.constant(np.array([1, 1, 0.5, 0.5], "float32"))
    x = m("Resize", m("Relu", m.input("x", [1, 2, 7, 7])), "", scales, mode="linear", name="half")
    with pytest.raises(sp.DefinitionError, match=r"Resize \(at 'half'\) disagrees with ONNX Run"):
        sp.import_model(m.model(m("Tanh", x))).build(**UNTUNED)


def test_no_index_leads_out_of_its_table():
    m = Maker()
    x, i = m.input("x", [2, 3]), m.input("i", [2, 2], TensorProto.INT64)
    model = m.model(
        m("Gather", x, i, axis=1), m("GatherElements", x, i, axis=1), m("GatherND", x, i)
    )
    built = sp.import_model(model).build(**UNTUNED)
    assert built.check.endswith("the import against ONNX Runtime")
    outputs = [np.empty(shape, "float32") for shape in ((2, 2, 2), (2, 2), (2,))]
    built(TABLE, np.array([[-1, 40], [-40, 1]]), *outputs)
    wanted = [TABLE[:, [[2, 2], [0, 1]]].tolist(), [[2, 2], [3, 4]], [5, 1]]
    assert [output.tolist() for output in outputs] == wanted


def test_an_import_that_cannot_be_checked_says_so():
    m = Maker()
    model = m.model(m("Gather", m.constant(TABLE), m.input("i", [1], TensorProto.INT64)))
    with pytest.warns(UserWarning, match="its import is not checked"):
        built = sp.import_model(model, inputs={"i": np.array([9])}).build(**UNTUNED)
    assert "import" not in built.check


def test_samples_of_nan_are_refused():
    m = Maker()
    with pytest.raises(sp.UsageError, match="holds NaN"):
        sp.import_model(m.model(m("Relu", m.input("x", [2, 3]))), inputs={"x": TABLE * np.nan})


def _exported(torch, function, *inputs):
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, *own: function(*own)})
    return torch.export.export(module(), inputs)


def test_torchs_own_rules_hold():
    torch = pytest.importorskip("torch")

    def function(x):
        return (
            x[:, -1],
            x[[-1, 0], [0, -2]],
            x * (torch.arange(4) / 4),
            torch.add(x, x[0], alpha=2),
            (x + torch.full((4, 4), -torch.inf).triu(1)).softmax(-1),
            torch.nn.functional.interpolate(x[None, None], size=(8, 7)),
            x.double() @ x.double(),
            None,
        )

    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
    built, wanted = (
        sp.import_model(_exported(torch, function, x)).build(**UNTUNED),
        function(x)[:-1],
    )
    built(x, *(outputs := [torch.empty(own.shape, dtype=own.dtype) for own in wanted]))
    torch.testing.assert_close(outputs, [*wanted])


def test_a_torch_operator_that_relax_converts_wrongly_is_named():
    torch = pytest.importorskip("torch")
    pool = torch.nn.AvgPool2d(2, divisor_override=1)
    with pytest.raises(sp.DefinitionError, match="avg_pool2d.* disagrees with PyTorch"):
        sp.import_model(torch.export.export(pool, (torch.ones(1, 2, 4, 4),))).build(**UNTUNED)
