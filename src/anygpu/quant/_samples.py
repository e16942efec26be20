"""Random blocks of any format, for checking kernels."""

import numpy as np
from numpy.typing import NDArray

from anygpu._core import dtypes
from anygpu.quant._format import Format

_FLOATS = {"F32": dtypes.float32, "F16": dtypes.float16, "BF16": dtypes.bfloat16}
# The ratio of floor to scale that centres the weights on zero, as trained ones are.
_FLOORS = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5, "Q4_1": -7.5, "Q5_1": -15.5}


def random_blocks(
    format: Format, random: np.random.Generator, rows: int, columns: int
) -> NDArray[np.uint8]:
    """The bytes of each row: any codes at all, with scales that keep the weights small."""
    if format.name in _FLOATS:
        values = 0.1 * random.standard_normal((rows, columns), np.float32)
        return values.astype(_FLOATS[format.name]).view(np.uint8)
    if format.name == "F8_E4M3":
        return np.asarray(random.integers(0, 256, (rows, columns)) & 0xBF, np.uint8)
    count = rows * columns // format.block
    fields = {
        name: random.integers(0, 256, (count, size), np.uint8)
        for name, size in format.fields.items()
    }
    for name in sorted(fields.keys() & {"scale", "floor"}):
        scales = random.uniform(1e-3, 2e-3, (count, 1)) * (
            _FLOORS[format.name] if name == "floor" else 1
        )
        fields[name] = scales.astype(f"<f{format.fields[name]}").view(np.uint8)
    if format.name == "MXFP4":
        fields["exponent"] = fields["exponent"] % 4 + 120
    elif format.name == "NVFP4":
        fields["factors"] %= 32
    elif format.name == "IQ1_M":  # the top four bits of its scale
        fields["factors"][:, -1] = fields["factors"][:, -1] & 15 | 0x10
    return np.concatenate(list(fields.values()), axis=1).reshape(rows, -1)
