"""The entry points of a program whose sizes vary."""

import json
import resource
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from sized_programs import decoded, decoder, graph_of, linked, variable
from tvm import relax

import searchpolicy as sp
from searchpolicy.graph.frontends.ops.values import Value, emit
from searchpolicy.graph.programs.memory import plan_block
from searchpolicy.runtime.manifest import read_manifest

FIXTURES = Path(__file__).parents[1] / "fixtures"


def arrays(b, t, p):
    ids, whole = np.ones((b, t), "int64"), np.ones((p + t, b, 2, 4), "float32")
    return [ids, whole, whole.copy(), np.zeros((b, t, 2, 4), "f"), np.zeros((b, 2, 4), "f")]


@cache
def pooled():
    """Its one input has the shape [4*h, w + 1]."""

    def body(h, w):
        x = variable("x", 4 * h, w + 1)
        return [x], lambda: [emit(relax.op.sum, Value(x).reshape([h, 4, w + 1]), [1]).expr]

    return linked(graph_of({"h": (1, 6), "w": (1, 5)}, body))


@pytest.mark.parametrize(
    ("sizes", "in_tvm", "in_python"),
    [
        ((4, 1, 0), "B must be from 1 to 3", r"ids has the shape \(4, 1\), but B must be from 1"),
        ((1, 21, 1), "T must be from 1 to 20", "T must be from 1 to 20"),
        ((1, 1, 41), "P must be from 0 to 40", r"keys .* is P \+ T, so P is 41, but P must be"),
        ((1, 3, -1), "P must be from 0 to 40", "so P is -1"),
        ((1, 9, 40), r"P \+ T must be at most 48", r"but is 40 \+ 9.* ids .* keys "),
    ],
)
def test_sizes_out_of_range_are_refused_before_anything_runs(sizes, in_tvm, in_python):
    given = arrays(*sizes)
    with pytest.raises(ValueError, match=in_tvm):
        decoder().module["main"](*given)
    for way in (decoder(), decoder().bind):
        with pytest.raises(sp.ArgumentError, match=in_python):
            way(*given)
    assert (given[1] == 1).all() and not given[4].any()


def test_dimensions_must_agree():
    given = arrays(2, 3, 4)
    given[2] = given[2][1:]
    whole = given[1]
    for values in (given[2], whole.astype("int32"), whole[..., None], whole[:, ::-1], [1], None):
        with pytest.raises(ValueError, match="values must be a contiguous array .* of keys"):
            decoder().module["main"](*given[:2], values, *given[3:])
    with pytest.raises(TypeError, match="5 arguments"):
        decoder().module["main"](*given[:2])
    with pytest.raises(sp.ArgumentError, match=r"must have \(7, 2, 2, 4\), as B is 2, T is 3 and"):
        decoder()(*given)
    with pytest.raises(sp.ArgumentError, match="values is an output, but overlaps keys"):
        decoder()(given[0], given[1], given[1], *given[3:])


def test_a_call_writes_the_last_rows_of_a_cache():
    ids, keys, values, y, sums = given = arrays(2, 3, 4)
    wanted = decoded(ids, keys[:4].transpose(1, 2, 0, 3), values[:4].transpose(1, 0, 2, 3))
    decoder().bind(*given)()
    got = [y, keys.transpose(1, 2, 0, 3), sums, values.transpose(1, 0, 2, 3)]
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5)


def test_sizes_are_solved_for():
    for shape in [(4, 2), (24, 6), (12, 3)]:
        x = np.arange(np.prod(shape), dtype="float32").reshape(shape)
        np.testing.assert_array_equal(pooled().run(x)[0], x.reshape(-1, 4, shape[1]).sum(1))
    x, y = np.ones((9, 3), "float32"), np.ones((2, 3), "float32")
    with pytest.raises(sp.ArgumentError, match=r"must have \(8, 3\), as h is 2 and w is 2"):
        pooled().run(x)
    with pytest.raises(ValueError, match=r"dimension 0 of x must be h\*4"):
        pooled().module["main"](x, y)
    with pytest.raises(sp.UsageError, match="no cache"):
        pooled().new_state()


def test_a_size_that_no_shape_tells_is_an_error():
    def body(m, n):
        x = variable("x", m + n)
        return [x], lambda: [(Value(x) + Value(x)).expr]

    with pytest.raises(sp.DefinitionError, match="tells the size m"):
        linked(graph_of({"m": (1, 6), "n": (1, 5)}, body))


def test_a_long_chain_needs_two_slots_and_never_writes_what_it_reads():
    def body(n):
        def chain():
            y = Value(x)
            for _ in range(6):
                y = y @ Value(np.eye(8, dtype="float32"))
            return [y.expr]

        return [x := variable("x", n, 8)], chain

    graph = graph_of({"n": (1, 4096)}, body)
    plan = plan_block(graph)
    assert [[*map(str, slot)] for slot in plan.slots] == [["32*n"], ["32*n"]]
    for layer in graph.layers:
        slots = [plan.places[t] for t in layer.arguments if t in plan.places]
        assert len({*slots}) == len(slots)


def test_scratch_memory_follows_the_call_and_is_kept_for_the_next():
    def body(n):
        x = variable("x", n)

        def outer():  # Its one intermediate takes 4*n*n bytes: 4 TiB at the top of the range.
            table = Value(x).reshape([n, 1]) * Value(x).reshape([1, n])
            return [emit(relax.op.sum, table, [1]).expr, emit(relax.op.max, table, [1]).expr]

        return [x], outer

    graph = graph_of({"n": (1, 2**20)}, body)
    assert "4*n*n" in str(plan_block(graph).slots)
    x, y, z = np.ones((3, 3000), "float32")
    (call := linked(graph).bind(x, y, z))()
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    call()
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 10
    assert (y == 3000).all()


def test_the_run_command_takes_sizes_and_profiles_the_cases_that_run(cli):
    decoder().export("decoder.so")

    def run(*flags):
        status, out, err = cli("run", "decoder.so", "--time", "0.01", "--json", *flags)
        return err if status else json.loads(out)

    assert run()["sizes"] == {"B": 3, "T": 20, "P": 28}
    assert run("--size", "P=40", "--size", "B=1")["sizes"] == {"B": 1, "T": 8, "P": 40}
    short, long = (
        {row["layer"] for row in run("--profile", "--size", f"T={t}")["layers"]} for t in (1, 20)
    )
    assert short != long and short | long == {layer["layer"] for layer in decoder().layers}
    assert "T must be from 1 to 20, not 21" in run("--size", "T=21")
    assert "at most 48, not 49" in run("--size", "T=9", "--size", "P=40")
    assert "no size 'Q'" in run("--size", "Q=1")
    ids = np.array([[1, 2, 3]])
    pasts = {"keys": np.zeros((1, 2, 0, 4), "f"), "values": np.zeros((1, 0, 2, 4), "f")}
    for given in ({}, dict(zip(pasts, decoded(ids, **pasts)[1::2], strict=True))):
        np.savez("in.npz", ids=ids, **given)
        run("--inputs", "in.npz", "--outputs", "out.npz")
        with np.load("out.npz") as saved:
            for n, wanted in enumerate(decoded(ids, **pasts | given)):
                np.testing.assert_allclose(saved[f"output{n}"], wanted, rtol=1e-5)


def test_the_manifest_of_version_3_is_read(tmp_path):
    text = (FIXTURES / "manifest-v3.json").read_bytes().strip()
    (tmp_path / "decoder.so").write_bytes(b"\x7fELF" + text + b"\0")
    manifest, made = read_manifest(tmp_path / "decoder.so"), decoder().manifest
    assert manifest.encode() == text + b"\0" and manifest.version == 3
    for field in ("arguments", "sizes", "caps", "caches"):
        assert getattr(manifest, field) == getattr(made, field)


@pytest.mark.slow
def test_the_torch_operator_solves_for_sizes_too():
    torch = pytest.importorskip("torch")
    operator = pooled().as_torch_op()
    compiled = torch.compile(lambda x: operator(x) + 1, backend="aot_eager", dynamic=True)
    for x in (torch.ones(8, 3), torch.ones(20, 5)):
        torch.testing.assert_close(compiled(x), torch.full((len(x) // 4, x.shape[1]), 5.0))
    with pytest.raises(sp.ArgumentError, match="h must be from 1 to 6"):
        operator(torch.ones(28, 3))
