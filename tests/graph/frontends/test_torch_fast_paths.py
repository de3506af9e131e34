"""Our forms of torch's fused transformer operators compute what those do."""

import itertools

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

from searchpolicy.graph.frontends.torch.fast_paths import (  # noqa: E402
    encoder_layer,
    multi_head_attention,
)


def masks():
    by_key = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    by_query = torch.ones(5, 5, dtype=torch.bool).triu(1)
    both = (by_key[:, None, None] | by_query).expand(2, 2, 5, 5).contiguous()
    return (None, None), (by_query, 0), (by_key, 1), (both, 2)


def drawn(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64) / 2 for shape in shapes]


def test_attention():
    q, k, v, *weights = drawn(*[(2, 5, 8)] * 3, (24, 8), (24,), (8, 8), (8,))
    for (mask, kind), is_averaged in itertools.product(masks(), (True, False)):
        arguments = (q, k, v, 8, 2, *weights, mask, True, is_averaged, kind)
        wanted = torch._native_multi_head_attention(*arguments)
        torch.testing.assert_close(multi_head_attention(*arguments), wanted)


def test_an_encoders_layer():
    x, *first = drawn((2, 5, 8), (24, 8), (24,), (8, 8), (8,))
    rest = drawn(*[(8,)] * 4, (16, 8), (16,), (8, 16), (8,))
    for mask, *flags in itertools.product(masks(), (True, False), (True, False)):
        arguments = (x, 8, 2, *first, *flags, 1e-5, *rest, *mask)
        wanted = torch._transformer_encoder_layer_fwd(*arguments)
        torch.testing.assert_close(encoder_layer(*arguments), wanted)
