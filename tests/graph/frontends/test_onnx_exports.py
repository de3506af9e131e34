"""What torch.onnx makes of transformers, with any batch, length and past."""

import numpy as np
import pytest
from sized_onnx import assert_as_onnx_runtime

from searchpolicy.graph.passes.pipeline import CHANNELS_LAST, GraphsByLayout

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

ENCODER = {"batch": (1, 2), "new": (1, 9)}
DECODER = ENCODER | {"past": (0, 11)}
SMALL = {
    "vocab_size": 9, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
    "intermediate_size": 16, "max_position_embeddings": 24, "initializer_range": 0.2,
}  # fmt: skip
TOKENS, MASK, PAST = {0: "batch", 1: "new"}, {0: "batch", 1: "total"}, {0: "batch", 2: "past"}


class Calling(torch.nn.Module):
    def __init__(self, function, model=None):
        super().__init__()
        self.function, self.model = function, model

    def forward(self, *inputs):
        return self.function(*inputs)


def with_a_gap(shape, point):
    mask = np.ones(shape)
    mask[0, 1:2] = 0
    return mask


def fused(module, inputs, sizes, path):
    """Export it and compare it. `inputs` has a sample and the open axes for each name."""
    samples, axes = zip(*inputs.values(), strict=True)
    names = {"input_names": [*inputs], "dynamic_axes": dict(zip(inputs, axes, strict=True))}
    torch.onnx.export(module.eval(), samples, path, dynamo=False, opset_version=17, **names)
    graph = assert_as_onnx_runtime(
        str(path), sizes, mask=with_a_gap, ids=lambda shape, _: np.arange(shape[1]) % 9
    )
    return GraphsByLayout(graph)[CHANNELS_LAST]


def has_attention(graph):
    return any(layer.name.startswith("attention") for layer in graph.layers)


def ones(*shape):
    return torch.ones(shape, dtype=torch.long)


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_an_encoder(family, tmp_path):
    model = transformers.AutoModel.from_config(getattr(transformers, f"{family}Config")(**SMALL))
    module = Calling(lambda ids, mask: model(ids, mask).last_hidden_state, model)
    inputs = {"ids": (ones(2, 5), TOKENS), "mask": (ones(2, 5).tril(3), TOKENS)}
    assert has_attention(fused(module, inputs, ENCODER, tmp_path / "model.onnx"))


@pytest.mark.parametrize(("family", "groups"), [("Llama", 1), ("GPT2", 2)])
def test_a_decoder(family, groups, tmp_path):
    config = getattr(transformers, f"{family}Config")(**SMALL, num_key_value_heads=groups)
    model = transformers.AutoModelForCausalLM.from_config(config)

    def step(ids, mask, keys, values):
        cache = transformers.DynamicCache()
        cache.update(keys, values, 0)
        logits = model(ids, attention_mask=mask, past_key_values=cache).logits
        return logits, cache.layers[0].keys, cache.layers[0].values

    inputs = {"ids": (ones(2, 3), TOKENS), "mask": (ones(2, 7), MASK)}
    inputs |= {name: (torch.zeros(2, groups, 4, 8), PAST) for name in ("keys", "values")}
    graph = fused(Calling(step, model), inputs, DECODER, tmp_path / "model.onnx")
    assert has_attention(graph) and len(graph.caches) == 2


def test_a_causal_mask_that_is_written_into_a_slice(tmp_path):
    """As transformers 4 made it, and so as most published decoders have it."""

    def step(x, mask, past):
        keys, (batch, _, new, _), total = torch.cat([past, x], 2), x.shape, mask.shape[1]
        positions = torch.arange(past.shape[2], keys.shape[2])
        causal = torch.full((new, total), -1e30).triu(1) * (
            torch.arange(total) > positions[:, None]
        )
        causal = causal[None, None].expand(batch, 1, -1, -1).clone()
        is_padding = causal[..., :total] + mask[:, None, None] == 0
        causal[:, :, :, :total] = causal[..., :total].masked_fill(is_padding, -1e30)
        return (x @ keys.transpose(2, 3) + causal[..., : keys.shape[2]]).softmax(-1) @ keys, keys

    inputs = {"x": (torch.zeros(2, 2, 3, 8), {0: "batch", 2: "new"}), "mask": (ones(2, 7), MASK)}
    inputs["past"] = torch.zeros(2, 2, 4, 8), PAST
    graph = fused(Calling(step), inputs, DECODER, tmp_path / "model.onnx")
    assert has_attention(graph) and len(graph.caches) == 1
