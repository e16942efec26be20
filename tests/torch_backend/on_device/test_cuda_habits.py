"""Parts of PyTorch that reach for CUDA's machinery, or for whatever device is registered."""

import time

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint
from torch.testing import assert_close
from torch.utils.data import DataLoader

import anygpu as ag

X = torch.arange(12.0).view(3, 4)


def test_a_loader_may_ask_for_pinned_memory():
    batches = [x.to("anygpu", non_blocking=True) for x in DataLoader(X, 2, pin_memory=True)]
    assert_close(torch.cat(batches).to("cpu", non_blocking=True), X)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_may_make_its_batches_on_the_device():
    if ag.torch.as_array(X.to("anygpu")).device.name != "cpu":
        pytest.skip("a forked process cannot use a driver")
    loader = DataLoader(X.to("anygpu"), 2, num_workers=1, timeout=300)
    assert_close(torch.cat(list(loader)), X.to("anygpu"))


def test_a_loader_shuffles_when_the_device_is_the_default():
    with torch.device("anygpu"):
        (order,) = DataLoader(range(20), 20, shuffle=True, generator=torch.Generator("anygpu"))
    assert order.tolist() != sorted(order.tolist()) == list(range(20))


def test_activations_can_wait_on_the_host():
    x = X.to("anygpu").requires_grad_()
    with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type="anygpu"):
        total = (x * x).sum()
    assert_close(torch.autograd.grad(total, x)[0].cpu(), 2 * X)


@pytest.fixture(params=[False, True], ids=["alone", "beside another"])
def _any_accelerators(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)


@pytest.mark.usefixtures("_any_accelerators")
def test_data_parallel_moves_the_model_and_its_inputs():
    model = nn.Linear(4, 2)
    wanted, wrapped = model(X), nn.DataParallel(model)
    assert_close([wrapped(X), wrapped(input=X)], [wanted.to("anygpu")] * 2)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.usefixtures("_any_accelerators")
def test_distributed_checkpoints(tmp_path):
    checkpoint.save({"x": X.to("anygpu"), "y": X}, checkpoint_id=tmp_path)
    loaded = {"x": torch.zeros(3, 4), "y": torch.zeros(3, 4, device="anygpu")}
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    assert_close(loaded, {"x": X, "y": X}, check_device=False)


def test_events_time_what_lies_between_them():
    start, end = (torch.anygpu.Event(enable_timing=True) for _ in range(2))
    with pytest.raises(ValueError, match="recorded first"):
        start.elapsed_time(end)
    before = time.perf_counter()
    start.record()
    time.sleep(0.002)
    torch.accelerator.current_stream().record_event(end)
    assert 1.9 < start.elapsed_time(end) <= (time.perf_counter() - before) * 1e3


def test_waiting_for_a_stream_waits_for_its_kernels():
    side, x = torch.anygpu.Stream(), X.to("anygpu")
    side.wait_stream(torch.anygpu.current_stream())
    with torch.anygpu.stream(side), pytest.raises(IndexError):
        x.gather(0, x.long())
        side.synchronize()


def test_no_question_about_memory_reaches_the_missing_allocator():
    """PyTorch would fail an assertion, or crash."""
    for name in torch.accelerator.memory.__all__:
        answer = getattr(torch.accelerator, name)()
        assert (answer is None) == name.startswith(("empty", "reset"))
    assert torch.anygpu.get_device_properties(0).total_memory == torch.anygpu.mem_get_info()[1]


def test_compiling_needs_no_named_backend():
    x, function = X.to("anygpu"), torch.compile(lambda x: x.sin() * 2 + 1, mode="max-autotune")
    with pytest.warns(UserWarning, match="Inductor's mode and options have no effect"):
        function(x)
    with ag.profile() as profile:
        result = function(x)
    assert len(profile.events) == 1
    assert_close(result.cpu(), X.sin() * 2 + 1)
