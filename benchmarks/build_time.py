"""How long a model takes to build with no tuning: cold, and again from the user cache.

python benchmarks/build_time.py [--only resnet18] [--repeat 3]
python benchmarks/build_time.py --model encoder.onnx --size sequence_length=1:512

Each build is a fresh process, timed from its start to its exit. The cache is a temporary one.
Memory is the peak of the sum over that process and its workers, with shared pages counted once.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

BUILD = """
import json, sys
import searchpolicy as sp
path, given = sys.argv[1], json.loads(sys.argv[2])
built = sp.import_model(path, verbose=0, **given).build(on_miss="default", verbose=0)
assert built.verified
built.module
"""
SAMPLING_SECONDS = 0.25


def memory(pid):
    total = 0
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total


def build(path, given, cache, watches=False):
    """Its seconds, and its peak bytes if it `watches`, which slows it."""
    env = os.environ | {"SEARCHPOLICY_CACHE_DIR": str(cache), "SEARCHPOLICY_CACHE_SIZE": "20G"}
    started, peak = time.perf_counter(), 0
    child = subprocess.Popen([sys.executable, "-c", BUILD, str(path), json.dumps(given)], env=env)
    while watches and child.poll() is None:
        peak = max(peak, memory(child.pid))
        time.sleep(SAMPLING_SECONDS)
    if child.wait():
        sys.exit(f"{path} did not build.")
    return time.perf_counter() - started, peak


def report(name, path, given, args):
    cold, cached = [], []
    for _ in range(args.repeat):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(build(path, given, cache)[0])
            cached.append(build(path, given, cache)[0])
    line = f"{name:13} cold {statistics.median(cold):5.1f} s"
    line += f"  cached {statistics.median(cached):4.1f} s"
    if not args.no_memory:
        with tempfile.TemporaryDirectory() as cache:
            peak = build(path, given, cache, watches=True)[1]
        line += f"  peak memory {peak / 1e6:.0f} MB  file {os.path.getsize(path) / 1e6:.0f} MB"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=["resnet18", "minilm"])
    parser.add_argument("--model", type=Path, help="an ONNX file of your own")
    parser.add_argument("--size", action="append", default=[], metavar="NAME=LOW:HIGH")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--no-memory", action="store_true", help="skip the build that is watched")
    args = parser.parse_args()
    if args.model:
        ranges = (text.split("=") for text in args.size)
        sizes = {name: [*map(int, ends.split(":"))] for name, ends in ranges}
        report(args.model.name, args.model, {"sizes": sizes or None}, args)
        return
    from networks import network

    with tempfile.TemporaryDirectory() as folder:
        for name in args.only:
            model = network(name, folder)
            shapes = {key: data.shape for key, data in model.inputs.items()}
            report(name, model.path, {"shapes": shapes}, args)


if __name__ == "__main__":
    main()
