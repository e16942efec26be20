import torch
from torch.utils import _pytree as pytree

import anygpu as ag


def compiled(model, device="cpu", fullgraph=False, dynamic=None, **options):
    options = {"device": device, "strict": True} | options
    return torch.compile(
        model, backend="anygpu", fullgraph=fullgraph, dynamic=dynamic, options=options
    )


def nmse(got, wanted):
    """The worst among the results."""
    errors = []
    for ours, theirs in zip(*map(pytree.tree_leaves, (got, wanted)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        errors.append((ours.double() - theirs).square().sum() / theirs.double().square().sum())
    return torch.stack(errors).max().item()


def launches(function, *inputs, **keywords):
    """The operator of each launch in one call."""
    with ag.profile() as profile:
        function(*inputs, **keywords)
    return [event.operator for event in profile.events]


def with_statistics(model):
    """A new batch norm does next to nothing, which would hide a wrong fold."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for values in (module.weight, module.bias, module.running_mean, module.running_var):
                values.data.uniform_(0.5, 1.5)
    return model.eval()
