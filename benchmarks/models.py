"""Time anygpu beside llama.cpp on the same files, and write the table and the chart.

    python benchmarks/models.py gpu --peer path/to/llama-bench
    python benchmarks/models.py portable --peer path/to/llama-bench
    python benchmarks/models.py cpu --peer path/to/llama-bench

It writes models with random weights in well-known shapes (about 45 GB for `gpu`), and checks our
logits before it times anything. The figures go to benchmarks/results/SUITE.json, and from there
into docs/performance.md and docs/speed.svg.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import report

from anygpu import llm
from anygpu._runtime.discovery import get_device
from anygpu.llm._engine.step import Feed
from anygpu.llm._synthetic import write_model

CHECKED_LAYERS = 4
CHECKED_STEPS = 8
NMSE_LIMIT = 1e-3
PEER_WARM_UPS = 2
PROMPT = 512
SAMPLING = ("--temperature", "0.8", "--top-k", "40", "--top-p", "0.95")


class Row(NamedTuple):
    model: str
    device: str
    depth: int = 0
    variant: str = ""
    flags: tuple[str, ...] = ()


EIGHT_B = "llama-3.1-8b"
SUITES = {
    "gpu": [
        Row("smollm2-135m", "vulkan"),
        Row("llama-3.2-1b", "vulkan"),
        Row(EIGHT_B, "vulkan"),
        Row(EIGHT_B, "vulkan", 16384),
        Row("qwen3-30b-a3b", "vulkan"),
        Row("qwen3.5-4b", "vulkan"),
        Row("gpt-oss-20b", "vulkan"),
        Row(EIGHT_B, "vulkan", variant="sampling", flags=SAMPLING),
    ],
    "portable": [
        Row(EIGHT_B, "vulkan+no-matrix", variant="int8 dots"),
        Row(EIGHT_B, "vulkan+no-matrix+no-dot", variant="no int8 dots"),
        Row(EIGHT_B, "webgpu", variant="WebGPU"),
        Row(EIGHT_B, "opencl", variant="OpenCL"),
    ],
    "cpu": [Row("smollm2-135m", "cpu"), Row("llama-3.2-1b", "cpu")],
}


def row_of(result):
    return Row(*(result[field] for field in Row._fields[:-1]), tuple(result["flags"]))


def file_of(folder, model, layers=None):
    return folder / f"{model}{f'-{layers}' if layers else ''}.gguf"


def make(folder, model, layers):
    path = file_of(folder, model, layers)
    if not path.exists():
        write_model(path.with_suffix(".part"), model, layers=layers).rename(path)


def token_ids(model):
    return np.random.default_rng(0).integers(model.vocabulary_size, size=PROMPT + CHECKED_STEPS)


def exact_logits(path):
    model = llm.load(path, "cpu", context=1024, precision="exact", progress=False)
    return np.asarray(model.logits(token_ids(model).tolist())[PROMPT - 32 :])


def fast_logits(path, device):
    """The same rows: the end of a prefill, and then single steps."""
    model = llm.load(path, device, context=1024, progress=False)
    engine, ids = model._requests.engine, token_ids(model).tolist()
    sequence = engine.pages.open([])
    steps = [ids[:PROMPT], *([token] for token in ids[PROMPT:])]
    return np.concatenate([engine.logits([Feed(sequence, step)])[-32:] for step in steps])


def errors(got, exact):
    """The median NMSE of a token's logits, since a near tie may pick another expert."""
    each = ((got - exact) ** 2).sum(-1, np.float64) / (exact**2).sum(-1, np.float64)
    parts = {"prefill": each[:-CHECKED_STEPS], "decode": each[-CHECKED_STEPS:]}
    return {name: float(np.median(part)) for name, part in parts.items()}


def check(rows, folder, peer):
    """Make the files, and compare a few layers of each model with the CPU's exact logits."""
    models = list(dict.fromkeys(row.model for row in rows))
    workers = max(1, get_device("cpu").capabilities.compute_units // 2)
    with ProcessPoolExecutor(workers, get_context("spawn"), max_tasks_per_child=1) as pool:
        short = [pool.submit(make, folder, model, CHECKED_LAYERS) for model in models]
        whole = [pool.submit(make, folder, model, None) for model in reversed(models)]
        paths = {model: file_of(folder, model, CHECKED_LAYERS) for model in models}
        for job in short:
            job.result()
        pairs = dict.fromkeys((row.model, row.device) for row in reversed(rows))
        fast = {pair: pool.submit(fast_logits, paths[pair[0]], pair[1]) for pair in pairs}
        exact = {model: pool.submit(exact_logits, paths[model]) for model in models}
        # The peer's first run on a GPU compiles shaders, and can be several times slower.
        on_gpu = dict.fromkeys(row.model for row in rows if row.device != "cpu")
        first = [pool.submit(run_peer, peer, paths[model], "-n", 16, "-r", 2) for model in on_gpu]
        # Ours is not slower, but this way our kernels compile side by side.
        warm = [row for row in rows if row.model in on_gpu and not row.depth]
        first += [pool.submit(time_ours, row, paths[row.model], 2, 1) for row in warm]
        found = {pair: errors(job.result(), exact[pair[0]].result()) for pair, job in fast.items()}
        for job in whole + first:
            job.result()
    for pair, nmse in found.items():
        print(*pair, ", ".join(f"{name} NMSE {value:.1e}" for name, value in nmse.items()))
    return found


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed: {done.stderr[-2000:]}")
    return done.stdout


def time_ours(row, path, generate, repeats):
    sizes = ("--prompt", PROMPT, "--generate", generate, "--depth", row.depth, "--repeats", repeats)
    command = (sys.executable, "-m", "anygpu", "bench", path, "--device", row.device, "--json")
    return json.loads(output_of(*command, *sizes, *row.flags))


def run_peer(peer, path, *flags):
    lines = output_of(peer, "-m", path, "-fa", 1, "-p", PROMPT, "-o", "jsonl", *flags).splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


def time_peer(peer, row, path, generate, repeats):
    flags = ["-n", generate, "-d", row.depth, "-r", repeats + PEER_WARM_UPS]
    if row.device == "cpu":
        flags += ["-t", get_device("cpu").capabilities.compute_units]
    tests = run_peer(peer, path, *flags)
    runs = {
        "prefill_runs" if test["n_prompt"] else "decode_runs": test["samples_ts"][PEER_WARM_UPS:]
        for test in tests
    }
    return {"build": tests[0]["build_commit"], "backend": tests[0]["backends"]} | runs


def pooled(timings):
    result = dict(timings[0])
    for phase in ("prefill", "decode"):
        speeds = [speed for timing in timings for speed in timing[f"{phase}_runs"]]
        result |= {f"{phase}_runs": speeds, f"{phase}_tps": statistics.median(speeds)}
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--peer", default="llama-bench")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "anygpu-models"))
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument(
        "--match", default="", help="renew only rows whose model or variant matches"
    )
    options = parser.parse_args()
    if options.suite == "portable":  # the peer does without matrix units too
        os.environ |= {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
    options.folder.mkdir(parents=True, exist_ok=True)
    rows = [r for r in SUITES[options.suite] if re.search(options.match, f"{r.model} {r.variant}")]
    generate = 64 if options.suite == "cpu" else 128
    checked, peers = check(rows, options.folder, options.peer), {}
    if not all(value <= NMSE_LIMIT for nmse in checked.values() for value in nmse.values()):
        raise SystemExit(f"an NMSE is over {NMSE_LIMIT}, so times would not count")
    results = {row_of(result): result for result in report.load(options.suite)}
    # A CPU shares its memory with neighbours, whose load must fall on both sides alike.
    turns = options.repeats if options.suite == "cpu" else 1
    for row in rows:
        sizes = (file_of(options.folder, row.model), generate, options.repeats // turns)
        ours, peer = [], peers.setdefault((row.model, row.depth), [])
        for _ in range(turns):
            ours.append(time_ours(row, *sizes))
            if len(peer) < turns:
                peer.append(time_peer(options.peer, row, *sizes))
        result = {"nmse": checked[row.model, row.device], "peer": pooled(peer)}
        results[row] = row._asdict() | {"ours": pooled(ours)} | result
        print(report.line(results[row]), flush=True)
        report.save(options.suite, [results[r] for r in SUITES[options.suite] if r in results])
    report.publish()


if __name__ == "__main__":
    main()
