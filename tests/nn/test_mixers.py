"""What the recurrent layers of a flat batch cost. Their results are among the operator cases."""

from types import SimpleNamespace

import anygpu as ag
from anygpu.nn._recurrent.mixers import DeltaSizes, delta_mixer


def test_a_delta_nets_step_is_one_launch_on_a_gpu(device):
    sizes = DeltaSizes(4, 2, 16, 16, 4, grouped=False)
    numbers = ag.asarray([0, 1], dtype=ag.int32, device=device)
    one = SimpleNamespace(
        starts=numbers, sources=numbers[:1], targets=numbers[1:], one_token_each=True
    )
    shapes = (
        (1, sizes.channels),
        (4, sizes.channels),
        (1, 4),
        (1, 4),
        (1, 4, 16),
        (2, sizes.state_size),
    )
    arrays = [ag.ones(shape, ag.float32, device=device) for shape in shapes]
    (step := ag.jit(lambda: delta_mixer(*arrays, one, sizes, 1e-6)))()
    # One more packs the segments, once for all layers.
    assert len(step._last_plan.commands) - 1 == (4 if device.capabilities.simd_registers else 1)
