"""NumPy's own names for what the Array API standard calls something else."""

from anygpu._array import arithmetic, constants, joining, logic, numeric, reduction
from anygpu._array.array import Array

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
