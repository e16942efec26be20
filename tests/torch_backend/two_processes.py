"""One of two processes that train on half the batch each: `two_processes.py RANK FILE`."""

import copy
import sys

import torch
from torch import distributed, nn
from torch.testing import assert_close

import anygpu.torch


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return list(model.parameters())


def main(rank, file):
    anygpu.torch.register("cpu", strict=True)
    distributed.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(6, 4)
    own = copy.deepcopy(model).to("anygpu")
    own[0].weight.data += rank  # the first process's weights must win
    got = train(nn.parallel.DistributedDataParallel(own), x.chunk(2)[rank].to("anygpu"))
    assert_close(got, train(model, x), check_device=False)

    parts = list(torch.empty(2, 3, device="anygpu"))
    distributed.all_gather(parts, torch.full((3,), rank + 1.0, device="anygpu"))
    assert torch.stack(parts).tolist() == [[1] * 3, [2] * 3]
    (distributed.recv if rank else distributed.send)(parts[rank], 1 - rank)
    assert parts[rank].tolist() == [1] * 3
    distributed.barrier()
    distributed.destroy_process_group()
    print("agreed")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
