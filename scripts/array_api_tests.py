"""Run the Array API standard's own test suite on one device.

    git clone --recursive https://github.com/data-apis/array-api-tests CHECKOUT
    pip install -r CHECKOUT/requirements.txt
    python scripts/array_api_tests.py CHECKOUT [--device D] [--examples N] [PYTEST ARGUMENTS]

The examples are the same in every run.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import anygpu as ag


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--examples", type=int, default=20, help="for each test (default: 20)")
    options, for_pytest = parser.parse_known_args()
    if not (options.checkout / "array_api_tests").is_dir():
        parser.error(f"{options.checkout} is no checkout of data-apis/array-api-tests")
    try:
        ag.empty(0, device=options.device)
    except ag.DeviceError as error:
        parser.error(str(error))
    if not any(argument.startswith("array_api_tests") for argument in for_pytest):
        for_pytest.append("array_api_tests")
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--disable-deadline"]
    command += ["--derandomize", f"--max-examples={options.examples}", *for_pytest]
    with tempfile.TemporaryDirectory() as storage:
        environment = os.environ | {
            "ANYGPU_DEVICE": options.device,
            "ARRAY_API_TESTS_MODULE": "anygpu",
            "HYPOTHESIS_STORAGE_DIRECTORY": storage,
        }
        return subprocess.run(command, cwd=options.checkout, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
