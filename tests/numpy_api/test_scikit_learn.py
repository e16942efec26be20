"""scikit-learn's estimators run on our arrays through its Array API dispatch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.oracle, pytest.mark.many_kernels]


def test_estimators_stay_on_the_device_and_agree_with_numpy(device):
    pytest.importorskip("sklearn")
    program = Path(__file__).with_name("estimators_on_device.py")
    done = subprocess.run(
        [sys.executable, program, device.name],
        env=os.environ | {"SCIPY_ARRAY_API": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert len(results) == 5
    for name, result in results.items():
        assert result["on device"], name
        # The logistic fit is iterative, and stops at a tolerance of its own.
        assert result["error"] < (1e-3 if name == "LogisticRegression" else 2e-5), name
