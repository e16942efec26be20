"""Time ResNet-50 and ViT-Base beside eager PyTorch on CUDA.

    python benchmarks/pytorch.py [--device D] [--match REGEX]

Weights are random. Through `compile`, both sides take and give tensors on the CPU; through `load`,
both keep them on the GPU. Each call is waited for. In float32 the peer has TF32 off; in float16 it
is `model.half()`, beside our `precision="fast"`. It takes the faster of its two memory formats.
Results are compared with the peer's in float32 before anything is timed. Each case is prepared in a
process of its own, and then they are timed in turn. A run without `--match` writes
benchmarks/results/pytorch.json.
"""

import argparse
import copy
import itertools
import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import report

import anygpu as ag
from anygpu._array.compare import nmse
from anygpu._runtime.discovery import get_device

LIMITS = {"float32": 1e-6, "float16": 1e-4}  # NMSE
WARM_UP_SECONDS = 0.2  # an idle GPU is slow to raise its clocks
TIMED_SECONDS = 0.15
FEWEST_CALLS = 5


class Case(NamedTuple):
    model: str
    batch: int
    dtype: str
    path: str

    def __str__(self):
        return f"{self.model}, batch {self.batch}, {self.dtype}, {self.path}"


CASES = [
    Case(*each)
    for each in itertools.product(("ResNet-50", "ViT-Base"), (1, 32), LIMITS, ("compile", "load"))
]


def build(name):
    import transformers as hf

    if name == "ResNet-50":
        return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)).eval()
    return hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)).eval()


def our_call(case, model, images, device):
    import torch

    from anygpu.torch import load
    from anygpu.torch._compiling import backend

    precision = "fast" if case.dtype == "float16" else "exact"
    options = {"device": device, "precision": precision, "strict": True}
    if case.path == "compile":
        compiled = torch.compile(model, backend=backend, options=options, dynamic=False)
        return lambda: compiled(images).logits
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.pt2"
        torch.export.save(torch.export.export(model, (images,)), path)
        loaded = load(path, **options)
    array = ag.asarray(images.numpy(), device=device)

    def call():
        logits = loaded(array).logits
        device.synchronize()
        return logits

    return call


def peer_call(case, model, images, memory_format):
    import torch

    form = {"device": "cuda", "dtype": getattr(torch, case.dtype), "memory_format": memory_format}
    model, resident = copy.deepcopy(model).to(**form), images.to(**form)
    if case.path == "compile":
        return lambda: model(images.cuda().to(**form)).logits.float().cpu()

    def call():
        logits = model(resident).logits
        torch.cuda.synchronize()
        return logits

    return call


prepared = {}  # in a worker: our call, then the peer's


def prepare(case, device_name):
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("the peer is PyTorch on CUDA, which finds no device")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    device, model = get_device(device_name), build(case.model)
    images = torch.randn(case.batch, 3, 224, 224)
    ours = our_call(case, model, images, device)
    expected = copy.deepcopy(model).cuda()(images.cuda()).logits.cpu().numpy()
    error = float(nmse(np.asarray(ours()), expected))
    formats = [torch.contiguous_format, torch.channels_last][: 1 + (case.model == "ResNet-50")]
    prepared[case] = [ours, *(peer_call(case, model, images, each) for each in formats)]
    for call in prepared[case]:
        call()
    return {
        "case": str(case),
        "right": error <= LIMITS[case.dtype],
        **case._asdict(),
        "nmse": error,
        "description": device.adapter.description,
        "against": f"PyTorch {torch.__version__}",
    }


def median_seconds(call):
    until = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < until:
        call()
    times = []
    while len(times) < FEWEST_CALLS or sum(times) < TIMED_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(case):
    ours, *peers = map(median_seconds, prepared[case])
    return {"ours": ours, "peer": min(peers)}


def line(result):
    ours, peer = result["ours"], result["peer"]
    text = f"{result['case']:40} {ours * 1e3:8.2f} {peer * 1e3:8.2f} {peer / ours:6.2f}"
    return f"{text} {result['nmse']:8.0e}" + ("" if result["right"] else "   WRONG")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device")
    parser.add_argument("--match", default="", help="only cases whose name matches")
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    workers = {
        c: ProcessPoolExecutor(1, context) for c in CASES if re.search(options.match, str(c))
    }
    pending = [worker.submit(prepare, case, options.device) for case, worker in workers.items()]
    results = [each.result() for each in pending]
    print(f"{'milliseconds':40} {'anygpu':>8} {'PyTorch':>8} {'ratio':>6} {'NMSE':>8}")
    for result, (case, worker) in zip(results, workers.items(), strict=True):
        result |= worker.submit(measure, case).result()
        print(line(result), flush=True)
    if not all(result["right"] for result in results):
        raise SystemExit("a result differs from the peer's, so these times do not count")
    if not options.match:
        report.save("pytorch", results)


if __name__ == "__main__":
    main()
