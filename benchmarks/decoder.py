"""A language model's prefill and decode, against PyTorch, ONNX Runtime and llama.cpp.

python benchmarks/decoder.py [--only float32 int4] [--time 300] [--turns 5] [--keep DIR]

`float32` has the published weights, which bfloat16 happens to hold. `float32-full` has them with
noise in their last bits, so that they need all 32.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import llama_cpp
import numpy as np
import torch
from encoders import TEXT, session_of
from side_by_side import wait_for_idle_threads
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import searchpolicy as sp
from measure.host import default_threads

SIZES = {"sequence_length": (1, 512), "past_length": (0, 2047)}
KINDS = ("float32", "float32-full", "int8", "int4")
PROMPT, STEPS = 128, 32


class _WithPast(torch.nn.Module):
    """The model as Optimum exports it, but with only the last position's logits, as ours has."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, pasts):
        cache = DynamicCache()
        for layer, pair in enumerate(zip(pasts[::2], pasts[1::2], strict=True)):
            cache.update(*pair, layer)
        output = self.model(input_ids, attention_mask, position_ids, cache, logits_to_keep=1)
        return output.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def _past_shape(config, length):
    return 1, config.num_key_value_heads, length, config.hidden_size // config.num_attention_heads


def exported(model, path: Path) -> Path:
    if path.exists():
        return path
    parts = [f"{n}.{x}" for n in range(model.config.num_hidden_layers) for x in ("key", "value")]
    axes = {"input_ids": {1: "sequence_length"}, "attention_mask": {1: "total_length"}}
    axes |= {"position_ids": {1: "sequence_length"}}
    axes |= {f"past_key_values.{part}": {2: "past_length"} for part in parts}
    pasts = [torch.zeros(_past_shape(model.config, 4)) for _ in parts]
    ones = torch.ones(1, 7, dtype=torch.int64)
    args = ones[:, :3], ones, torch.arange(4, 7)[None], pasts
    names = {"input_names": [*axes], "output_names": ["logits", *(f"present.{p}" for p in parts)]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _WithPast(model).eval(), args, path, dynamo=False, dynamic_axes=axes, **names
        )
    return path


def with_pytorch(model):
    """A function from the next ids to their logits, in a new sequence."""
    cache = DynamicCache()

    @torch.inference_mode()
    def step(ids):
        return model(torch.from_numpy(ids), past_key_values=cache, logits_to_keep=1).logits.numpy()

    return step


def with_onnx_runtime(session, config):
    names = [each.name for each in session.get_inputs()]
    pasts = [np.zeros(_past_shape(config, 0), "float32") for _ in names[3:]]

    def step(ids):
        positions = np.arange(ids.shape[1])[None] + pasts[0].shape[2]
        inputs = [ids, np.ones((1, positions[0, -1] + 1), "int64"), positions, *pasts]
        logits, *pasts[:] = session.run(None, dict(zip(names, inputs, strict=True)))
        return logits

    return step


def with_ours(built):
    built.reset()
    return lambda ids: built.run(input_ids=ids)[0]


def generate(step, prompt):
    """Seconds a token in prefill and in decode, and the greedy tokens."""
    wait_for_idle_threads()
    clock, tokens, ids = [time.perf_counter()], [], prompt
    for _ in range(STEPS + 1):
        tokens.append(int(step(ids)[0, -1].argmax()))
        ids = np.array([tokens[-1:]])
        clock.append(time.perf_counter())
    return (clock[1] - clock[0]) / PROMPT, (clock[-1] - clock[1]) / STEPS, tokens


def compare(kind, model, built, prompt, folder, turns):
    runs = {"ours": lambda: generate(with_ours(built), prompt)}
    if kind.startswith("float32"):
        session = session_of(exported(model, folder / "decoder.onnx"))
        runs["PyTorch"] = lambda: generate(with_pytorch(model), prompt)
        runs["ONNX Runtime"] = lambda: generate(with_onnx_runtime(session, model.config), prompt)
    else:
        given = llama_cpp.quantised_file(model, kind, folder), PROMPT, STEPS, default_threads()
        runs["llama.cpp"] = lambda: (np.nan, llama_cpp.seconds_a_token(*given), None)
    results = [[run() for run in runs.values()] for _ in range(turns + 1)][1:]
    times = np.array([[result[:2] for result in turn] for turn in results])
    for n, name in enumerate(runs):
        rates, ratios = 1 / np.median(times[:, n], 0), np.median(times[:, n] / times[:, 0], 0)
        line = f"{kind:12} {name:12} prefill {rates[0]:6.0f}/s, decode {rates[1]:6.1f}/s"
        if n:
            line += f"; ours is {ratios[0]:.2f}x and {ratios[1]:.2f}x"
        if n and (tokens := results[0][n][2]):
            line += f"; same tokens: {tokens == results[0][0][2]}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--time", type=float, default=0, help="seconds of tuning; 0 for none")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--keep", help="a folder for the libraries. Those in it are used again.")
    args = parser.parse_args()
    how = {"time_budget": args.time} if args.time else {"on_miss": "default"}
    torch.set_num_threads(default_threads())
    prompt = np.array([AutoTokenizer.from_pretrained(args.model).encode(TEXT.read_text())[:PROMPT]])
    with tempfile.TemporaryDirectory() as scratch:
        for kind in args.only:
            model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
            for weights in model.parameters() if kind == "float32-full" else ():
                weights.data *= 1 + 1e-6 * torch.randn_like(weights)
            folder, started = Path(args.keep or scratch), time.monotonic()
            if not (library := folder / f"decoder-{kind}.so").exists():
                weights = None if kind.startswith("float32") else kind
                built = sp.import_model(model, sizes=SIZES, weights=weights).build(**how, verbose=0)
                seconds = time.monotonic() - started
                print(f"{kind}: built in {seconds:.0f} s, verified: {built.verified}")
                built.export(library)
            if args.turns:
                compare(kind, model, sp.load_library(library), prompt, folder, args.turns)


if __name__ == "__main__":
    main()
