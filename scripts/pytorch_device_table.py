"""Run PyTorch's OpInfo samples on the eager device, for the table in docs/pytorch-device.md."""

import re
import sys
from pathlib import Path

import torch

import anygpu.torch

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "pytorch-device.md"
SAMPLES = 3


def table(verdicts, device):
    raising = [name for name, verdict in verdicts.items() if verdict.errors]
    hosted = [name for name, verdict in verdicts.items() if verdict.gaps and not verdict.errors]
    whole = len(verdicts) - len(raising) - len(hosted)
    version = torch.__version__.partition("+")[0]
    share = f"{whole / len(verdicts):.0%}"
    return [
        f"| of {len(verdicts)} in PyTorch {version}, on `{device}` | | |",
        "|---|--:|---|",
        f"| agree with the CPU, wholly on the device | {whole} | {share} |",
        f"| agree, but some calls use the CPU | {len(hosted)} | {listed(hosted)} |",
        f"| raise for some calls | {len(raising)} | {listed(raising)} |",
    ]


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def main():
    sys.path.insert(0, str(ROOT / "tests" / "torch_backend"))
    from device_sweep import NAMES, judge

    anygpu.torch.register()
    verdicts = {name: judge(name, SAMPLES) for name in NAMES}
    if wrong := [f"{name}: {v.faults[0]}" for name, v in verdicts.items() if v.faults]:
        raise SystemExit("\n".join(["These differ from the CPU:", *wrong]))
    rows = table(verdicts, anygpu.get_device().name)
    marks = r"(<!-- opinfo -->\n).*?(<!-- /opinfo -->)"
    page = PAGE.read_text(encoding="utf-8")
    page = re.sub(marks, lambda found: found[1] + "\n".join([*rows, found[2]]), page, flags=re.S)
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
