"""Time anygpu beside llama.cpp on the same files, and write the tables and the chart.

    python benchmarks/models.py gpu shapes portable --peer path/to/llama-bench
    python benchmarks/models.py cpu --peer path/to/llama-bench

It writes models with random weights in well-known shapes (about 45 GB for `gpu`, and as much for
`shapes`), and checks our logits before it times anything. Files are written, checked and loaded
side by side, and then timed one at a time. Each row goes at once to benchmarks/results/SUITE.json,
and in the end from there into docs/performance.md and docs/speed.svg.
"""

import argparse
import functools
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import report
from together import alone

from anygpu import llm
from anygpu._runtime.discovery import get_device
from anygpu.llm._engine.step import Feed
from anygpu.llm._speed import Stopwatch, tokens_needed
from anygpu.llm._splitting import named_devices
from anygpu.llm._synthetic import SHAPES, write_model
from anygpu.nn._sampling_settings import sampling_settings

CHECKED_ROWS = 32  # the last of a prompt
CHECKED_STEPS = 48  # so that a run of near ties between experts cannot set the median
NMSE_LIMIT = 1e-3
PEER_WARM_UPS = 2
PROMPT = 512
WITHOUT_MATRIX_UNITS = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}


class Row(NamedTuple):
    model: str
    device: str = "vulkan"
    depth: int = 0
    variant: str = ""
    layers: int | None = None
    types: str | None = None

    @property
    def label(self):
        return report.label(self._asdict())

    def file(self, folder):
        return file_of(folder, self.model, self.layers, self.types)

    @property
    def shortened(self):
        """With just enough layers for each kind to occur, and for errors to add up."""
        layers = 2 if SHAPES[self.model].width > 4096 else 4
        return Row(self.model, self.device, layers=layers, types=self.types)


EIGHT_B = "llama-3.1-8b"
SUITES = {
    "gpu": [
        Row("smollm2-135m"),
        Row("llama-3.2-1b"),
        Row(EIGHT_B),
        Row(EIGHT_B, depth=16384),
        Row("qwen3-30b-a3b"),
        Row("qwen3.5-4b"),
        Row("gpt-oss-20b"),
        Row(EIGHT_B, variant="sampling"),
    ],
    # The large ones are cut to about as many bytes as the 8B has.
    "shapes": [
        Row(EIGHT_B),
        Row("llama-3.2-1b"),
        Row("llama-3.2-3b"),
        Row("qwen2.5-7b"),
        Row("qwen3-14b", layers=20),
        Row("mistral-small-24b", layers=12),
        Row("qwen3-32b", layers=14),
        Row("llama-3.3-70b", layers=8),
        Row(EIGHT_B, types="Q4_0"),
        Row(EIGHT_B, layers=16, types="Q8_0"),
        Row(EIGHT_B, types="IQ4_XS"),
    ],
    "families": [
        Row("qwen3-next-80b-a3b", layers=12),
        Row("nemotron-h-8b"),
        Row("nemotron-3-30b-a3b", layers=14),
        Row("glm-4.5-air", layers=8),
    ],
    "split": [
        Row(EIGHT_B, "opencl", variant="OpenCL alone"),
        Row(EIGHT_B, "vulkan,opencl", variant="split between Vulkan and OpenCL"),
    ],
    "portable": [
        Row(EIGHT_B, "vulkan+no-matrix", variant="int8 dots"),
        Row(EIGHT_B, "vulkan+no-matrix+no-dot", variant="no int8 dots"),
        Row(EIGHT_B, "webgpu", variant="WebGPU"),
        Row(EIGHT_B, "opencl", variant="OpenCL"),
    ],
    "cpu": [Row("smollm2-135m", "cpu"), Row("llama-3.2-1b", "cpu")],
}


def file_of(folder, model, layers=None, types=None):
    return folder / f"{'-'.join(str(part) for part in (model, layers, types) if part)}.gguf"


def make(folder, model, layers=None, types=None):
    path = file_of(folder, model, layers, types)
    return path if path.exists() else write_model(path, model, layers=layers, types=types)


def bytes_read(path):
    """By a dense model for each token. Of its embeddings it reads one row, unless they are tied."""
    sizes = {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors}
    return sum(sizes.values()) - ("output.weight" in sizes) * sizes["token_embd.weight"]


def token_ids(model):
    random = np.random.default_rng(0)
    return random.integers(model.vocabulary_size, size=PROMPT + CHECKED_STEPS).tolist()


def exact_logits(path):
    model = llm.load(path, "cpu", context=1024, precision="exact", progress=False)
    engine, ids, unchecked = model._requests.engine, token_ids(model), PROMPT - CHECKED_ROWS
    sequence = engine.pages.open([])
    engine.sample([Feed(sequence, ids[:unchecked])])  # which spares their logits
    return np.asarray(engine.logits([Feed(sequence, ids[unchecked:])]))


def fast_logits(path, device):
    """The same rows: the end of a prefill, and then single steps."""
    model = llm.load(path, device, context=1024, progress=False)
    engine, ids = model._requests.engine, token_ids(model)
    sequence = engine.pages.open([])
    steps = [ids[:PROMPT], *([token] for token in ids[PROMPT:])]
    return np.concatenate([engine.logits([Feed(sequence, s)])[-CHECKED_ROWS:] for s in steps])


def errors(got, exact):
    """The median NMSE of a token's logits, since a near tie may pick another expert."""
    each = ((got - exact) ** 2).sum(-1, np.float64) / (exact**2).sum(-1, np.float64)
    parts = {"prefill": each[:-CHECKED_STEPS], "decode": each[-CHECKED_STEPS:]}
    return {name: float(np.median(part)) for name, part in parts.items()}


def processes(count, **options):
    return ProcessPoolExecutor(count, get_context("spawn"), **options)


def check(suites, folder, peer):
    """Make the files, and compare a few layers of each model with the CPU's exact logits."""
    short = dict.fromkeys(row.shortened for rows in suites.values() for row in rows)
    whole = {row.file(folder): row for rows in suites.values() for row in rows}
    with processes(os.cpu_count(), max_tasks_per_child=1) as pool:

        def written(rows):
            files = dict.fromkeys((row.model, row.layers, row.types) for row in rows)
            return [pool.submit(make, folder, *file) for file in files]

        paths = [job.result() for job in written(short)]
        fast = {row: pool.submit(fast_logits, row.file(folder), row.device) for row in short}
        exact = {path: pool.submit(exact_logits, path) for path in paths}
        # The peer's first run on a GPU compiles shaders, and can be several times slower.
        first_runs = dict.fromkeys(
            (row.shortened.file(folder), suite == "portable")
            for suite, rows in suites.items()
            for row in rows
            if row.device != "cpu"
        )
        jobs = [
            pool.submit(run_peer, peer, path, "-n", 16, "-r", 2, portable=portable)
            for path, portable in first_runs
        ]
        found = {r: errors(job.result(), exact[r.file(folder)].result()) for r, job in fast.items()}
        for job in jobs:
            job.result()
        for path in set(paths) - set(whole):
            path.unlink()
        for job in written(whole.values()):
            job.result()
    return found


@functools.lru_cache(1)
def loaded(path, device, needed):
    """With the default context if that will do, since it is what a user gets."""
    model = llm.load(path, device, progress=False)
    if model.context < needed:
        del model
        model = llm.load(path, device, needed, progress=False)
    return model


def time_ours(row, path, generate, repeats):
    """As `anygpu bench` does. A second call in the same process finds the model loaded."""
    model = loaded(path, row.device, tokens_needed(PROMPT, generate, row.depth))
    sampling = (0.8, 40, 0.95) if row.variant == "sampling" else (0.0, 0, 1.0)
    stopwatch = Stopwatch(model, sampling_settings(*sampling, 0.0, seed=0), row.depth, repeats)
    prefill, decode = stopwatch.prefill(PROMPT), stopwatch.decode(generate)
    adapter = model.device.adapter
    about = {"description": adapter.description, "driver": adapter.driver, "context": model.context}
    return about | {"prefill_runs": prefill.runs, "decode_runs": decode.runs}


def run_peer(peer, path, *flags, portable=False):
    command = [peer, "-m", path, "-fa", 1, "-p", PROMPT, "-o", "jsonl", *flags]
    environment = os.environ | (WITHOUT_MATRIX_UNITS if portable else {})
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    if done.returncode:
        raise SystemExit(f"{peer} failed: {done.stderr[-2000:]}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def time_peer(peer, row, path, generate, repeats, portable=False):
    flags = ["-n", generate, "-d", row.depth, "-r", repeats + PEER_WARM_UPS]
    if row.device == "cpu":
        flags += ["-t", get_device("cpu").capabilities.compute_units]
    tests = run_peer(peer, path, *flags, portable=portable)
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


def in_waves(rows, folder):
    """Runs of rows whose files take at most a third of the device's memory together."""
    wave, room = [], named_devices(rows[0].device)[0].capabilities.memory_bytes / 3
    for row in rows:
        if wave and sum(each.file(folder).stat().st_size for each in [*wave, row]) > room:
            yield wave
            wave = []
        wave.append(row)
    yield wave


def timed(rows, options):
    """Each row, with our speeds and the peer's."""
    peers = {}
    for wave in in_waves(rows, options.folder) if rows else ():
        with ExitStack() as stack:
            workers = {row: stack.enter_context(processes(1)) for row in wave}
            sizes = {r: (r.file(options.folder), 64 if r.device == "cpu" else 128) for r in wave}
            for job in [workers[row].submit(time_ours, row, *sizes[row], 1) for row in wave]:
                job.result()
            for row, worker in workers.items():
                # A CPU shares its memory with neighbours, whose load must fall on both sides alike.
                turns = options.repeats if row.device == "cpu" else 1
                test, portable = (*sizes[row], options.repeats // turns), row in SUITES["portable"]
                key = test, row.depth, row.device == "cpu", portable
                ours, peer = [], peers.setdefault(key, [])
                with alone():
                    for _ in range(turns):
                        ours.append(worker.submit(time_ours, row, *test).result())
                        if len(peer) < turns:
                            peer.append(time_peer(options.peer, row, *test, portable))
                yield row, {"ours": pooled(ours), "peer": pooled(peer)}


def save(suite, result):
    results = {report.label(each): each for each in [*report.load(suite), result]}
    report.save(suite, [results[row.label] for row in SUITES[suite] if row.label in results])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--peer", default="llama-bench")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "anygpu-models"))
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--match", default="", help="renew only rows whose label matches")
    options, started = parser.parse_args(), time.perf_counter()
    suites = {
        suite: [row for row in SUITES[suite] if re.search(options.match, row.label)]
        for suite in options.suites
    }
    rows = list(dict.fromkeys(row for own in suites.values() for row in own))
    if not rows:
        parser.error(f"no row matches {options.match!r}")
    options.folder.mkdir(parents=True, exist_ok=True)
    checked = check(suites, options.folder, options.peer)
    for row, nmse in checked.items():
        figures = ", ".join(f"{name} NMSE {value:.1e}" for name, value in nmse.items())
        print(f"{row.label} on {row.device}: {figures}", flush=True)
    right = {row for row, nmse in checked.items() if all(v <= NMSE_LIMIT for v in nmse.values())}
    for row, speeds in timed([row for row in rows if row.shortened in right], options):
        size = bytes_read(row.file(options.folder))
        result = row._asdict() | speeds | {"nmse": checked[row.shortened], "bytes": size}
        print(report.line(result), f"after {time.perf_counter() - started:.0f} s", flush=True)
        for suite in (suite for suite, own in suites.items() if row in own):
            save(suite, result)
    report.publish()
    if wrong := [row.label for row in rows if row.shortened not in right]:
        raise SystemExit(f"not timed, for an NMSE over {NMSE_LIMIT}: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
