"""Indexing, reductions, sorting, and the routines built on them, for the `anygpu` namespace."""

from anygpu._array.along_axis import put_along_axis, take_along_axis
from anygpu._array.compaction import argwhere, flatnonzero, nonzero
from anygpu._array.indexing import take
from anygpu._array.reduction import (
    all,
    any,
    argmax,
    argmin,
    count_nonzero,
    max,
    mean,
    min,
    prod,
    sum,
)
from anygpu._array.scan import cumprod, cumsum, cumulative_prod, cumulative_sum
from anygpu._array.searching import searchsorted
from anygpu._array.selection import topk
from anygpu._array.sorting import argsort, sort
from anygpu._routines.closeness import allclose, array_equal, isclose
from anygpu._routines.contraction import einsum
from anygpu._routines.covariance import average, corrcoef, cov
from anygpu._routines.exponential import logsumexp
from anygpu._routines.histograms import bincount, histogram
from anygpu._routines.moments import ptp, std, var
from anygpu._routines.nan import (
    nanargmax,
    nanargmin,
    nancumprod,
    nancumsum,
    nanmax,
    nanmean,
    nanmin,
    nanprod,
    nanstd,
    nansum,
    nanvar,
)
from anygpu._routines.products import diag, diagonal, dot, inner, kron, outer, trace, vdot
from anygpu._routines.quantiles import (
    median,
    nanmedian,
    nanpercentile,
    nanquantile,
    percentile,
    quantile,
)
from anygpu._routines.scattering import (
    gather,
    gather_nd,
    index_select,
    masked_fill,
    masked_select,
    scatter,
    scatter_reduce,
)
from anygpu._routines.sets import (
    isin,
    lexsort,
    unique,
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
)
from anygpu._routines.signals import convolve, correlate, diff, interp

__all__ = [
    "all",
    "allclose",
    "any",
    "argmax",
    "argmin",
    "argsort",
    "argwhere",
    "array_equal",
    "average",
    "bincount",
    "convolve",
    "corrcoef",
    "correlate",
    "count_nonzero",
    "cov",
    "cumprod",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "diag",
    "diagonal",
    "diff",
    "dot",
    "einsum",
    "flatnonzero",
    "gather",
    "gather_nd",
    "histogram",
    "index_select",
    "inner",
    "interp",
    "isclose",
    "isin",
    "kron",
    "lexsort",
    "logsumexp",
    "masked_fill",
    "masked_select",
    "max",
    "mean",
    "median",
    "min",
    "nanargmax",
    "nanargmin",
    "nancumprod",
    "nancumsum",
    "nanmax",
    "nanmean",
    "nanmedian",
    "nanmin",
    "nanpercentile",
    "nanprod",
    "nanquantile",
    "nanstd",
    "nansum",
    "nanvar",
    "nonzero",
    "outer",
    "percentile",
    "prod",
    "ptp",
    "put_along_axis",
    "quantile",
    "scatter",
    "scatter_reduce",
    "searchsorted",
    "sort",
    "std",
    "sum",
    "take",
    "take_along_axis",
    "topk",
    "trace",
    "unique",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
    "var",
    "vdot",
]
