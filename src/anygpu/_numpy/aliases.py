"""NumPy's own names for what the Array API standard calls something else."""

from anygpu._core.array import Array
from anygpu._numpy import constants, joining, logic, numeric
from anygpu._ops.map import arithmetic
from anygpu._ops.reduce import reduction

__all__ = [
    "absolute",
    "amax",
    "amin",
    "around",
    "bool_",
    "concatenate",
    "conjugate",
    "invert",
    "left_shift",
    "mod",
    "ndarray",
    "power",
    "right_shift",
    "true_divide",
]

absolute, conjugate, invert = arithmetic.abs, arithmetic.conj, arithmetic.bitwise_invert
mod, power, true_divide = arithmetic.remainder, arithmetic.pow, arithmetic.divide
left_shift, right_shift = logic.bitwise_left_shift, logic.bitwise_right_shift
amax, amin = reduction.max, reduction.min
around = numeric.round
concatenate = joining.concat
bool_, ndarray = constants.bool, Array
