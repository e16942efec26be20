"""Run spirv-val on every SPIR-V module in a kernel cache: `validate_spirv.py FOLDER`."""

import subprocess
import sys
from pathlib import Path

from anygpu._runtime.cache import _DIGEST_BYTES

MAGIC = (0x07230203).to_bytes(4, "little")


def main(folder: Path) -> str | None:
    entries = {path: path.read_bytes()[_DIGEST_BYTES:] for path in folder.iterdir()}
    modules = {path: data for path, data in entries.items() if data.startswith(MAGIC)}
    if not modules:
        return f"{folder} holds no SPIR-V"
    invalid = 0
    for path, module in modules.items():
        command = ["spirv-val", "--target-env", "vulkan1.1", "-"]
        checked = subprocess.run(command, input=module, capture_output=True)
        if checked.returncode:
            invalid += 1
            print(f"{path.name}: {checked.stderr.decode()}")
    print(f"{len(modules) - invalid} of {len(modules)} SPIR-V modules are valid")
    return "some SPIR-V is invalid" if invalid else None


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
