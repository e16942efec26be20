"""Fits scikit-learn's estimators on a device and on NumPy, and prints how far they differ as JSON.

It is a program because SciPy reads SCIPY_ARRAY_API when it is first imported.
"""

import json
import sys

import numpy as np
import sklearn
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge

import anygpu as ag

ESTIMATORS = {
    "PCA": (PCA(4, svd_solver="full"), "transform", "components_"),
    "PCA by covariance": (PCA(4, svd_solver="covariance_eigh"), "transform", "components_"),
    "LinearDiscriminantAnalysis": (LinearDiscriminantAnalysis(), "predict_proba", "coef_"),
    "Ridge": (Ridge(solver="svd"), "predict", "coef_"),
    "LogisticRegression": (LogisticRegression(tol=1e-6, max_iter=300), "predict_proba", "coef_"),
}


def compared(name, device):
    estimator, method, attribute = ESTIMATORS[name]
    data, labels = make_classification(
        200, 8, n_informative=6, n_redundant=0, n_classes=3, random_state=0
    )
    data, labels = data.astype(np.float32), labels.astype("f4" if name == "Ridge" else "i4")
    wanted = clone(estimator).fit(data, labels)
    x, y = ag.asarray(data, device=device), ag.asarray(labels, device=device)
    with sklearn.config_context(array_api_dispatch=True):
        fitted = clone(estimator).fit(x, y)
        results = getattr(fitted, method)(x), getattr(fitted, attribute)
    references = getattr(wanted, method)(data), getattr(wanted, attribute)
    return {
        "on device": all(isinstance(r, ag.Array) and r.device is x.device for r in results),
        "error": max(
            float(np.abs(np.asarray(got) - reference).max() / np.abs(reference).max())
            for got, reference in zip(results, references, strict=True)
        ),
    }


if __name__ == "__main__":
    print(json.dumps({name: compared(name, sys.argv[1]) for name in ESTIMATORS}))
