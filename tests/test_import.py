import subprocess
import sys

SCRIPT = """
import sys
import anygpu as ag

heavy = ("llvmlite", "wgpu", "pyopencl", "gguf", "tokenizers", "anygpu._backends", "anygpu.nn")
print([name for name in heavy if name in sys.modules])
print(ag.nn.rms_norm.__name__, ag.quant.from_bytes.__name__, hasattr(ag, "nothing"))
"""


def test_importing_loads_nothing_heavy_and_subpackages_come_on_first_use():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines() == ["[]", "rms_norm from_bytes False"]
