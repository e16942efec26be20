"""Runs PyTorch's OpInfo samples on the eager device, forward and backward, beside its CPU."""

import re
import warnings
from typing import NamedTuple

import torch
from opinfo import INFOS, Call, bad_calls, calls, copied, difference, function_of, outcome
from torch.utils import _pytree as pytree

from anygpu.torch._device import fallback

# Their values are random or unset, so only shapes and dtypes are compared.
_UNSPECIFIED = re.compile(
    r"empty|rand(?!_)|rand_like|dropout(?!_back)|rrelu|^(normal|uniform|bernoulli|multinomial|cauchy|"
    r"exponential|geometric|log_normal|resize_.*)\b|fractional_max_pool|_lowrank|multi_head_attention"
)
# What they do with NaN and infinities is unspecified, and PyTorch's own kernels differ in it.
_FINITE_ONLY = re.compile(
    r"linalg\.(?!vector_norm|cross|diagonal|vecdot|multi_dot|vander)|fft\.|stft|cholesky|^lu|^qr|svd|"
    r"triangular|pinverse|logdet|matrix_exp|_lowrank|nuc|searchsorted|bucketize|^(byte|char|short|"
    r"int|long|to)$|multinomial|bernoulli|^normal|cdist|pdist|quantile|"
    r"_softmax_backward_data|native_group_norm|instance_norm|polygamma|_polynomial_"
)
# Only a product of their results is unique.
_REBUILT = {
    "linalg.eigh": lambda w, v: (w, v * w[..., None, :] @ v.mH),
    "linalg.svd": lambda u, s, vh: (
        s,
        u[..., : s.shape[-1]] * s[..., None, :] @ vh[..., : s.shape[-1], :],
    ),
    "linalg.qr": lambda q, r: (q @ r if q.numel() else r.mH @ r,),
    "qr": lambda q, r: (q @ r,),
    # Outside training, the CPU gives no statistics and CUDA does.
    "_native_batch_norm_legit": lambda result, *_: (result,),
    "native_batch_norm": lambda result, *_: (result,),
    "svd": lambda u, s, v: (s,),
}


def dtype_of(info):
    known = info.supported_dtypes("cpu")
    return next((d for d in (torch.float32, torch.int64, torch.complex64) if d in known), None)


NAMES = [name for name, info in INFOS.items() if dtype_of(info) and "jiterator" not in name]


class Verdict(NamedTuple):
    gaps: set[str]  # operators that fell back to the CPU
    errors: list[str]  # of calls that the CPU accepts
    faults: list[str]  # other results than the CPU's, or results where it raises


def _moved(info, call, device):
    """`tensor_split` reads its later tensors on the CPU."""
    kept = 1 if info.name == "tensor_split" else len(call.arguments)
    arguments, keywords = Call(call.arguments[:kept], call.keywords).mapped(
        lambda x: copied(x, device)
    )
    named = {"device": device} if "device" in keywords else {}
    arguments = [
        device if isinstance(x, str | torch.device) and str(x) == "cpu" else x for x in arguments
    ]
    return Call((*arguments, *call.arguments[kept:]), keywords | named)


def _with_gradients(info, differentiates):
    function = function_of(info)

    def run(*arguments, **keywords):
        given = [
            x for x in pytree.tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor)
        ]
        sources = [
            x.requires_grad_() for x in given[:3] if differentiates and x.is_floating_point()
        ]
        result = function(*arguments, **keywords)
        result = _REBUILT[info.name](*result) if info.name in _REBUILT else result
        leaves = pytree.tree_leaves(result)
        if _UNSPECIFIED.search(info.name) or keywords.get("dropout_p"):
            leaves = [x if x is None else x * 0 if sources else torch.zeros_like(x) for x in leaves]
        ends = [x for x in leaves if getattr(x, "requires_grad", False)]
        if not ends:
            return leaves
        weights = [
            torch.arange(x.numel()).view(x.shape).cos().to(x.dtype).to(x.device) for x in ends
        ]
        return leaves, torch.autograd.grad(ends, sources, weights, materialize_grads=True)

    return run


def _on_device(function, call, info, repeats):
    def run():
        moved = _moved(info, call, "anygpu")
        result = function(*moved.arguments, **moved.keywords)
        torch.anygpu.synchronize()  # which raises what kernels have noted
        return result

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [outcome(run, Call((), {})) for _ in range(repeats)]


def judge(name, count, seed=0):
    """`count` samples, one with extreme values, and bad calls. The last sample comes four times,
    since the device fuses a call that recurs."""
    info, verdict = INFOS[name], Verdict(set(), [], [])
    plain = calls(info, dtype_of(info), count, seed)
    extreme = [] if _FINITE_ONLY.search(name) else calls(info, dtype_of(info), 1, seed, True)
    bad = [call for call in bad_calls(info) if "meta" not in str(call.mapped(lambda x: x.device))]
    tried = [(call, False) for call in plain + extreme + bad[: 4 * count]]
    tried += [(call, True) for call in plain if info.supports_autograd]
    for call, differentiates in tried:
        function = _with_gradients(info, differentiates)
        wanted = outcome(function, _moved(info, call, "cpu"))
        if differentiates and isinstance(wanted, Exception):
            continue
        fallback._reported.clear()
        recurs = plain and call is plain[-1] and differentiates == info.supports_autograd
        for turn, got in enumerate(_on_device(function, call, info, 4 if recurs else 1)):
            if fault := difference(info, got, wanted):
                found = verdict.errors if isinstance(got, Exception) else verdict.faults
                found.append(f"turn {turn}, {'backward of ' * differentiates}{call}: {fault}")
        if not isinstance(wanted, Exception):
            verdict.gaps.update(fallback._reported)
    return verdict
