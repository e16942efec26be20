"""Models that are too large for their device. A lowered CPU stands in for a GPU."""

import dataclasses
import gc
import itertools

import numpy as np
import pytest
from reference_llama import Reference, nmse, random_ids, tokens_of
from small_models import KINDS, assert_as_alone, write_kind

from anygpu import llm
from anygpu._runtime.discovery import get_device
from anygpu.llm._engine.step import Bucket
from anygpu.llm._inspection import inspect_model
from anygpu.llm._synthetic import write_model

OPTIONS = {"precision": "exact", "context": 256, "sequences": 4}


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    shape = dataclasses.replace(KINDS["windowed"], layers=3)
    return write_model(tmp_path_factory.mktemp("offloading") / "sparse.gguf", shape)


@pytest.fixture(scope="module")
def whole(sparse):
    return llm.load(sparse, "cpu", **OPTIONS)


def other_than_the_cpu(device):
    return get_device("cpu+no-dot") if device.name == "cpu" else device


def short_of(path, lacking):
    return inspect_model(path, "cpu+no-dot", gpu_memory="1kB", **OPTIONS).needed_bytes - lacking


def test_a_layer_runs_on_the_cpu(device, tmp_path):
    path, options = write_kind(tmp_path, "paged"), {**OPTIONS, "sequences": 1}
    limit = inspect_model(path, device, **options).needed_bytes - 1
    with pytest.warns(UserWarning, match="the CPU runs 1 layer"):
        model = llm.load(path, other_than_the_cpu(device), gpu_memory=limit, **options)
    Reference(path).assert_greedy([7], tokens_of(model.generate([7], 6)))


@pytest.mark.many_kernels
@pytest.mark.parametrize(
    ("lacking", "moved", "partitions"),
    [
        (1, "the experts of 1 layer", 3),
        (2_000_000, "the experts of 3 layers", 7),
        (3_300_000, "2 layers and the experts of 1 layer", 5),
    ],
)
def test_experts_move_before_layers(device, sparse, whole, lacking, moved, partitions):
    device, limit = other_than_the_cpu(device), short_of(sparse, lacking)
    with pytest.warns(UserWarning, match=rf"does not fit in .*, so the CPU runs {moved} \("):
        model = llm.load(sparse, device, gpu_memory=limit, **OPTIONS)
    prompts = [random_ids(count, count) for count in (70, 2)]
    logits = model.logits(prompts[0])
    assert logits.device is device
    assert nmse(logits, np.asarray(whole.logits(prompts[0]))) < 1e-10
    rounds = itertools.zip_longest(*(model.generate(prompt, 5) for prompt in prompts))
    for prompt, pieces in zip(prompts, zip(*rounds, strict=True), strict=True):
        assert_as_alone(whole, prompt, pieces)
    assert (
        len(model._runner.steps[Bucket(1, 1, True, True)].run._last_plan.recordings) == partitions
    )


def test_the_device_holds_no_more_than_it_may(sparse):
    device, limit = get_device("cpu+no-dot"), short_of(sparse, 2_000_000)
    gc.collect()  # or the new model would share the scratch of earlier ones
    before = device._pool.used
    with pytest.warns(UserWarning, match="the CPU runs"):
        model = llm.load(sparse, device, gpu_memory=f"{limit / 1e6}MB", **OPTIONS)
    model.warm_up()
    assert limit / 4 < device._pool.used - before <= limit


def test_with_too_little_memory_all_runs_on_the_cpu(sparse):
    with pytest.warns(UserWarning, match="1 MiB of cpu.no-dot, so the CPU runs all of it"):
        assert llm.load(sparse, "cpu+no-dot", gpu_memory="1 MiB").device.name == "cpu"


def test_the_context_shrinks_before_anything_moves(sparse, recwarn):
    limit = inspect_model(sparse, "cpu", context=1024, sequences=1).needed_bytes
    assert llm.load(sparse, "cpu+no-dot", gpu_memory=limit, sequences=1).context == 1024
    assert not recwarn


@pytest.mark.parametrize("size", [11, "11", "lots", "-1GB", 0, float("nan"), "1e999GB"])
def test_a_size_that_is_none_is_refused(sparse, size):
    with pytest.raises(ValueError, match="gpu_memory must be a size such as"):
        llm.load(sparse, "cpu", gpu_memory=size)
