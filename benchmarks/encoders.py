"""Text encoders, one build each, over many lengths and batches, against ONNX Runtime.

python benchmarks/encoders.py [--only minilm] [--time 300] [--turns 5]
"""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from side_by_side import in_turns
from tokenizers import Tokenizer

import searchpolicy as sp
from measure.host import default_threads

SIZES = {"batch_size": (1, 16), "sequence_length": (1, 512)}
POINTS = [(1, 8), (1, 31), (1, 128), (1, 512), (4, 8), (4, 77), (4, 256), (16, 20), (16, 128)]
POINTS += [(16, 512)]
MINILM, DISTILBERT = "Xenova/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"
NAMES = ("minilm", "distilbert", "minilm-int8")
TEXT = Path(__file__).parents[1] / "docs" / "architecture.md"


def _exported_distilbert(path: Path) -> Path:
    import torch
    from transformers import AutoModel

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModel.from_pretrained(DISTILBERT, attn_implementation="eager")

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids, attention_mask).last_hidden_state

    names, ids = ["input_ids", "attention_mask"], torch.ones(2, 9, dtype=torch.int64)
    axes = {name: dict(enumerate(SIZES)) for name in names}
    with warnings.catch_warnings(action="ignore"):
        options = {"dynamo": False, "input_names": names, "dynamic_axes": axes}
        torch.onnx.export(Encoder().eval(), (ids, ids.tril(7)), path, **options)
    return path


def onnx_file(name: str, folder: Path) -> Path:
    if name == "distilbert":
        path = folder / "distilbert.onnx"
        return path if path.exists() else _exported_distilbert(path)
    file = "model_quantized" if name.endswith("int8") else "model"
    return Path(hf_hub_download(MINILM, f"onnx/{file}.onnx"))


def session_of(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = default_threads()
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def inputs_for(session, batch: int, length: int) -> dict[str, np.ndarray]:
    """English text. Each row after the first is a token shorter, and is padded."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_truncation()
    ids = np.resize(np.array(tokenizer.encode(TEXT.read_text()).ids), (batch, length))
    mask = (np.arange(length) < length - np.arange(batch)[:, None]).astype("int64")
    given = {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": 0 * ids}
    return {each.name: given[each.name] for each in session.get_inputs()}


def compare(name: str, built, session, turns: int, points=POINTS) -> list[float]:
    speeds = []
    for point in points:
        inputs = inputs_for(session, *point)
        calls = {
            "ours": lambda x=inputs: built.run(**x),
            "peer": lambda x=inputs: session.run(None, x),
        }
        got, wanted = (call()[0] for call in calls.values())
        times = in_turns(calls, turns if np.prod(point) < 2000 else 2)
        speeds.append(float(np.median(times["peer"] / times["ours"])))
        ours, peer = (np.median(samples) * 1e3 for samples in times.values())
        error = np.abs(got - wanted).max() / np.abs(wanted).max()
        line = f"{name:12} {point[0]:2} x {point[1]:3}  {ours:8.2f} ms against {peer:8.2f}"
        print(f"{line}  {speeds[-1]:.2f}x  error {error:.0e}", flush=True)
    print(f"{name}: {statistics.geometric_mean(speeds):.2f}x, at least {min(speeds):.2f}x")
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--time", type=float, default=0, help="seconds of tuning; 0 for none")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--keep", help="a folder for the models and libraries")
    args = parser.parse_args()
    how = {"time_budget": args.time} if args.time else {"on_miss": "default"}
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.only:
            path, started = onnx_file(name, folder := Path(args.keep or scratch)), time.monotonic()
            built = sp.import_model(path, sizes=SIZES).build(**how, verbose=0)
            print(
                f"{name}: built in {time.monotonic() - started:.0f} s, verified: {built.verified}"
            )
            if args.keep:
                built.export(folder / f"{name}.so")
            if args.turns:
                compare(name, built, session_of(path), args.turns)


if __name__ == "__main__":
    main()
