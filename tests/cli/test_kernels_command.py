"""`anygpu kernels`, and the report that `anygpu check` writes."""

import json
from functools import partial
from pathlib import Path

import pytest
from fake_gpu import fake_gpu

from anygpu import _checks
from anygpu._checks import benchmark
from anygpu._errors import DeviceError
from anygpu._runtime import discovery
from anygpu.cli import _report, run_command
from anygpu.llm._synthetic import write_model


def test_a_model_is_compiled_and_nothing_runs(tmp_path, monkeypatch, capsys):
    device, driver = fake_gpu(simd_registers=16)
    monkeypatch.setitem(discovery._by_name, "fake", device)
    path = str(write_model(tmp_path / "model.gguf", types="Q8_0", layers=1))
    assert run_command(["kernels", path, "--device", "fake", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["kernels"]
    assert {row["phase"] for row in rows} == {"decode", "prefill"}
    assert {"matvec", "flash", "choose_token"} <= {row["name"] for row in rows}
    assert all(row["spills"] is None for row in rows)  # this driver does not say
    assert {call[0] for call in driver.calls} <= {"translate", "load"}
    assert run_command(["kernels", path, "--device", "fake"]) == 0
    assert f"{len(rows)} kernels compiled, none run" in capsys.readouterr().out


def test_a_missing_model_is_one_line(tmp_path, capsys):
    assert run_command(["kernels", str(tmp_path / "absent.gguf"), "--device", "cpu"]) == 1
    assert "absent.gguf" in capsys.readouterr().err


@pytest.fixture
def one_case(monkeypatch):
    cases = [case for case in _checks.all_cases() if case.name == "sum[rows]"]
    monkeypatch.setattr(_checks, "all_cases", lambda tier: cases)


def test_a_report_holds_checked_times_and_no_folder(one_case, tmp_path, monkeypatch):
    def refuse(device):
        raise DeviceError(f'File "{Path.home()}/A B/x.py": no {Path.home()}/cache/entry, 3 GB/s')

    monkeypatch.setattr(_report, "_statistics", refuse)
    monkeypatch.setattr(benchmark, "benchmark", partial(benchmark.benchmark, side=128))
    file = tmp_path / "report.json"
    assert run_command(["check", "--device", "cpu", "--report", str(file)]) == 0
    report = json.loads(file.read_text())
    assert report["passed"] == 1
    assert report["capabilities"]["target"]["subgroup_size"] == 16
    assert report["kernels"] == {"error": 'File "x.py": no entry, 3 GB/s'}
    assert len(report["benchmark"]) >= 6
    assert all(row["right"] and row["seconds"] > 0 for row in report["benchmark"])


def test_a_wrong_result_gets_no_time(monkeypatch):
    def trials(device, side):
        right = next(real(device, side))
        yield right._replace(last_rows=right.last_rows + 1)

    real = benchmark._trials
    monkeypatch.setattr(benchmark, "_trials", trials)
    (row,) = benchmark.benchmark(discovery.get_device("cpu"), 32)
    assert (row["right"], row["seconds"]) == (False, None)


def test_a_report_that_cannot_be_written_is_refused_first(one_case, tmp_path, capsys):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for file in (notes, tmp_path / "absent" / "report.json"):
        assert run_command(["check", "--device", "cpu", "--report", str(file)]) == 1
        assert "--report" in capsys.readouterr().err
    assert notes.read_text() == "mine"
