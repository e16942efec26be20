"""Special functions of each element, under SciPy's names. Integers give float32."""

from anygpu._ops.map.applying import binary as _binary
from anygpu._ops.map.applying import unary as _unary
from anygpu.special import _gamma, _logistic, _normal

__all__ = [
    "erf",
    "erfc",
    "erfinv",
    "expit",
    "gammaln",
    "log_ndtr",
    "logit",
    "ndtr",
    "ndtri",
    "xlogy",
]

erf = _unary("erf", _normal.erf, "F", "The error function.")
erfc = _unary("erfc", _normal.erfc, "F", "`1 - erf(x)`, accurate for large `x`.")
erfinv = _unary("erfinv", _normal.erfinv, "F", "The inverse of `erf`.")
ndtr = _unary("ndtr", _normal.ndtr, "F", "The standard normal distribution function.")
log_ndtr = _unary("log_ndtr", _normal.log_ndtr, "F", "`log(ndtr(x))`, accurate in both tails.")
ndtri = _unary("ndtri", _normal.ndtri, "F", "The inverse of `ndtr`.")
gammaln = _unary("gammaln", _gamma.log_gamma, "F", "The logarithm of `abs(gamma(x))`.")
expit = _unary("expit", _logistic.expit, "F", "The logistic function, `1 / (1 + exp(-x))`.")
logit = _unary("logit", _logistic.logit, "F", "The inverse of `expit`.")
xlogy = _binary("xlogy", _logistic.xlogy, "F", "`x1 * log(x2)`, and 0 where `x1` is 0.")

for _name in __all__:
    globals()[_name].__module__ = __name__  # where pickle finds it
