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


def test_each_public_name_has_one_home_and_says_what_it_is():
    import anygpu as ag

    names = [name for _, listed in ag._sources() for name in listed]
    assert sorted({name for name in names if names.count(name) > 1}) == []
    functions = [getattr(ag, name) for name in ag.__all__ if callable(getattr(ag, name))]
    assert len(functions) > 200
    assert [function for function in functions if not function.__doc__] == []
    assert {"add", "einsum", "nn", "vecdot"} <= set(dir(ag))
