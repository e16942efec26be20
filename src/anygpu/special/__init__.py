"""Special functions of each element, under SciPy's names. Integers give floats."""

from anygpu._ops.map.applying import binary as _binary
from anygpu._ops.map.applying import unary as _unary
from anygpu.lang import _erf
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

erf = _unary("erf", _erf.erf, "D", "The error function.")
erfc = _unary("erfc", _erf.erfc, "D", "`1 - erf(x)`, accurate for large `x`.")
erfinv = _unary("erfinv", _normal.erfinv, "D", "The inverse of `erf`.")
ndtr = _unary("ndtr", _normal.ndtr, "D", "The standard normal distribution function.")
log_ndtr = _unary("log_ndtr", _normal.log_ndtr, "D", "`log(ndtr(x))`, accurate in both tails.")
ndtri = _unary("ndtri", _normal.ndtri, "D", "The inverse of `ndtr`.")
gammaln = _unary("gammaln", _gamma.log_gamma, "D", "The logarithm of `abs(gamma(x))`.")
expit = _unary("expit", _logistic.expit, "D", "The logistic function, `1 / (1 + exp(-x))`.")
logit = _unary("logit", _logistic.logit, "D", "The inverse of `expit`.")
xlogy = _binary("xlogy", _logistic.xlogy, "D", "`x1 * log(x2)`, and 0 where `x1` is 0.")

for _name in __all__:
    globals()[_name].__module__ = __name__  # where pickle finds it
