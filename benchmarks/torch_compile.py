"""torch.compile with our backend, against Inductor with freezing and against eager PyTorch.

python benchmarks/torch_compile.py [--only resnet-50] [--time 60] [--batch 1] [--tokens 128]

Each backend makes its first call in a process of its own, with an empty cache. Then all are timed
in turns in one process, where Inductor and we build from those caches.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

MODELS = {
    "resnet-50": ("microsoft/resnet-50", "AutoModelForImageClassification"),
    "vit-base": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "distilbert": ("distilbert/distilbert-base-uncased", "AutoModel"),
}
TRIAL_RUN = "tiny"  # Random weights, to try this script.
BACKENDS = ("inductor", "searchpolicy")
TURNS = 20


def load(name, args):
    """A model, and its inputs by name."""
    torch.manual_seed(0)
    if name == TRIAL_RUN:
        config = transformers.DistilBertConfig(vocab_size=99, dim=32, n_layers=1, n_heads=2)
        model = transformers.DistilBertModel(config)
    else:
        model = getattr(transformers, MODELS[name][1]).from_pretrained(MODELS[name][0])
    if model.main_input_name == "pixel_values":
        return model.eval(), {"pixel_values": torch.randn(args.batch, 3, 224, 224)}
    ids = torch.randint(model.config.vocab_size, (args.batch, args.tokens))
    return model.eval(), {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def compiled(model, backend, options=None):
    return torch.compile(model, backend=backend, options=options)


def first_call(name, backend, args):
    """Seconds from `torch.compile` to its first result. They include the backend's import."""
    model, inputs = load(name, args)
    start = time.perf_counter()
    compiled(model, backend)(**inputs)
    return time.perf_counter() - start


def side_by_side(name, args):
    from side_by_side import in_turns

    import searchpolicy as sp

    model, inputs = load(name, args)
    models = {"eager": model, "searchpolicy": compiled(model, "searchpolicy")}
    if args.time:
        models["tuned"] = compiled(model, "searchpolicy", {"time_budget": args.time, "verbose": 0})
    wanted = model(**inputs)[0]
    outputs = {kind: each(**inputs)[0] for kind, each in models.items()}
    # Freezing also changes how Dynamo captures a module, so it is on for Inductor alone.
    with torch._inductor.config.patch(freezing=True):
        models["inductor"] = compiled(model, "inductor")
        outputs["inductor"] = models["inductor"](**inputs)[0]
    print(sp.torch_report(), file=sys.stderr)
    with torch.compiler.set_stance("fail_on_recompile"):
        calls = {kind: lambda each=each: each(**inputs) for kind, each in models.items()}
        times = in_turns(calls, TURNS)
    return {
        kind: {
            "seconds": statistics.median(samples),
            "speed": statistics.median(times["inductor"] / samples),
            "error": float((outputs[kind] - wanted).abs().max() / wanted.abs().max()),
        }
        for kind, samples in times.items()
    }


def in_process(name, step, folder):
    variables = {
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "SEARCHPOLICY_CACHE_DIR": str(folder / "searchpolicy"),
        "TORCHINDUCTOR_FREEZING": str(int(step == "inductor")),
        "TMPDIR": str(folder),  # Inductor keeps its compiled headers there.
    }
    command = [sys.executable, __file__, *sys.argv[1:], "--step", name, step]
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def compare(name):
    with tempfile.TemporaryDirectory() as folder:
        first = {backend: in_process(name, backend, Path(folder)) for backend in BACKENDS}
        results = in_process(name, "turns", Path(folder))
    for kind, result in results.items():
        line = f"{name:11} {kind:13} {result['seconds'] * 1e3:8.2f} ms  {result['speed']:.2f}x"
        line += f"  error {result['error']:.1e}"
        print(line + (f"  first call {first[kind]:.1f} s" if kind in first else ""), flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*MODELS, TRIAL_RUN], default=[*MODELS])
    parser.add_argument("--time", type=float, help="also tune, for this many seconds")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.step:
        name, step = args.step
        with torch.no_grad():
            found = first_call(name, step, args) if step in BACKENDS else side_by_side(name, args)
        print(json.dumps(found))
        return
    results = [*map(compare, args.only)]
    for kind in results[0]:
        mean = statistics.geometric_mean(each[kind]["speed"] for each in results)
        print(f"geometric mean {kind:13} {mean:.2f}x Inductor")


if __name__ == "__main__":
    main()
