"""Causal models of transformers, their caches, and weights in few bits."""

import pytest
from torch_models import UNTUNED, evaluated, kinds, random

import searchpolicy as sp

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow
F = torch.nn.functional
SIZES = {"sequence_length": (1, 8), "past_length": (0, 30)}
PROMPT = torch.tensor([[3, 17, 5, 29, 11]])


def tiny(family, **changes):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 40, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3,
        "max_position_embeddings": 24, "bos_token_id": None, "eos_token_id": None,
    }  # fmt: skip
    config = getattr(transformers, f"{family}Config")(**(sizes | changes))
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def no_past(model, batch=1):
    pasts = (t for t in model.operators.inputs if t.name.startswith("past"))
    return [
        torch.empty(batch, t.shape[1], 0, t.shape[3], dtype=getattr(torch, t.dtype)) for t in pasts
    ]


def weight_types(model):
    return {tensor.dtype for tensor in model.graph.constants if tensor.size >= 512}


def test_a_build_generates_torchs_greedy_tokens():
    module = tiny("Llama", num_hidden_layers=2, tie_word_embeddings=True)
    model = sp.import_model(module, sizes=SIZES, verbose=0)
    assert len(model.graph.caches) == 4 and kinds(model)["attention"] == 2
    built, tokens = model.build(**UNTUNED), PROMPT
    new = tokens
    for _ in range(13):
        (logits,) = built.run(input_ids=new)
        tokens = torch.cat([tokens, new := torch.as_tensor(logits).argmax(-1)], 1)
    assert built.verified and len({*tokens[0, 5:].tolist()}) > 3
    assert torch.equal(tokens, module.generate(PROMPT, max_new_tokens=13, do_sample=False))
    with pytest.raises(sp.ArgumentError, match="24"):  # The model's own limit.
        built.run(input_ids=torch.zeros(1, 8, dtype=torch.int64))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("GPT2", {}),
        ("Qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}),
        ("Gemma", {"attn_implementation": "eager"}),
    ],
)
def test_other_families_go_on_from_their_past(family, changes):
    module = tiny(family, **changes)
    model = sp.import_model(module, inputs={"logits_to_keep": 0}, sizes=SIZES, verbose=0)
    assert len(model.graph.caches) == 2 and kinds(model)["attention"] == 1
    first, *past = evaluated(model, [PROMPT[:, :4], *no_past(model)])
    second, *_ = evaluated(model, [PROMPT[:, 4:], *past])
    torch.testing.assert_close(
        torch.cat([first, second], 1), module(PROMPT).logits, rtol=1e-3, atol=1e-4
    )


def test_a_batch_takes_a_mask_and_its_padding_takes_no_position():
    module = tiny("GPT2")
    model = sp.import_model(module, sizes=SIZES | {"batch_size": (1, 3)}, verbose=0)
    mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
    logits, *_ = evaluated(model, [PROMPT.repeat(2, 1), mask, *no_past(model, 2)])
    wanted = torch.cat([module(ids).logits[:, -1:] for ids in (PROMPT, PROMPT[:, 2:])])
    torch.testing.assert_close(logits, wanted, rtol=1e-3, atol=1e-4)


def test_bfloat16_stays_narrow():
    module = tiny("Llama").bfloat16()
    model = sp.import_model(module, sizes=SIZES, verbose=0)
    assert weight_types(model) == {"bfloat16"} and kinds(model)["attention"] == 1
    logits, *_ = evaluated(model, [PROMPT, *no_past(model)])
    torch.testing.assert_close(logits, module(PROMPT).logits[:, -1:], rtol=0.05, atol=0.1)


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        (None, "needs the ranges of its new tokens and of its past"),
        (SIZES | {"width": (1, 2)}, "only other size is batch_size"),
        (SIZES | {"sequence_length": (0, 8)}, "Only past_length may start at 0"),
        (SIZES | {"past_length": (24, 30)}, "at most 24, the model's own limit"),
    ],
)
def test_bad_sizes_are_named(sizes, words):
    with pytest.raises(sp.UsageError, match=words):
        sp.import_model(tiny("Llama"), sizes=sizes, verbose=0)


def test_a_users_export_with_a_dynamic_cache():
    from transformers.integrations.executorch import export_with_dynamic_cache

    module, mask = tiny("Llama"), torch.ones_like(PROMPT)
    model = sp.import_model(export_with_dynamic_cache(module, PROMPT, mask), verbose=0)
    logits, *_ = evaluated(model, [PROMPT, mask])
    torch.testing.assert_close(logits, module(PROMPT).logits, rtol=1e-3, atol=1e-4)


def test_a_users_export_with_a_static_cache():
    from transformers.integrations.executorch import convert_and_export_with_cache

    module, length = tiny("Llama"), torch.export.Dim("length", max=8)
    module.generation_config = transformers.GenerationConfig(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": 12},
    )
    sizes = {"input_ids": {1: length}, "cache_position": {0: length}}
    program = convert_and_export_with_cache(module, PROMPT, torch.arange(5), sizes, strict=False)
    model = sp.import_model(program, verbose=0)
    state = [torch.as_tensor(data) for data in model.operators.effects.first_values.values()]
    first, *state = evaluated(model, [PROMPT[:, :4], torch.arange(4), *state])
    second, *_ = evaluated(model, [PROMPT[:, 4:], torch.tensor([4]), *state])
    torch.testing.assert_close(
        torch.cat([first, second], 1), module(PROMPT).logits, rtol=1e-3, atol=1e-4
    )


class Quantised(torch.nn.Module):
    def __init__(self):
        super().__init__()
        codes = torch.randint(16, (32, 64), dtype=torch.int32)
        self.register_buffer("bytes", torch.randint(-127, 128, (32, 64), dtype=torch.int8))
        self.register_buffer("nibbles", torch.randint(256, (32, 32), dtype=torch.uint8))
        self.register_buffer("packed", torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1))
        self.register_buffer("scales", random(32) / 64)
        self.register_buffer("factors", random(2, 32, 2))

    def forward(self, x, ids):
        pairs = torch.stack([self.nibbles & 15, self.nibbles >> 4], -1)
        groups = (pairs.view(32, 2, 32).float() - 8) * self.factors[..., :1].transpose(0, 1)
        return (
            torch.ops.aten._weight_int8pack_mm(x, self.bytes, self.scales),
            torch.ops.aten._weight_int4pack_mm_for_cpu(x, self.packed, 32, self.factors),
            F.linear(x, self.bytes.to(x.dtype)) * self.scales,
            F.linear(x, self.bytes * self.scales[:, None], self.scales),
            F.linear(x, groups.view(32, 64)),
            F.embedding(ids, self.bytes.float() * self.scales[:, None]),
            x[:, :32] + (self.bytes * self.scales[:, None]).digamma()[:, 0],
        )


def test_quantised_weights_stay_narrow():
    module, inputs = Quantised(), [random(3, 64), torch.tensor([4, 31])]
    model = sp.import_model(module, inputs=inputs, verbose=0)
    assert weight_types(model) == {"int8", "uint8"}
    built = model.build(**UNTUNED)
    assert built.verified
    torch.testing.assert_close(
        built.run(*inputs), [*module(*inputs)], rtol=1e-4, atol=1e-3, equal_nan=True
    )
