"""Write tests/public_interface.txt: all that a release promises to keep, one thing a line."""

import contextlib
import inspect
import io
import json
import re
import runpy
import tempfile
import tomllib
from pathlib import Path
from unittest import mock

import typer

from anygpu import _checks, cli
from anygpu.llm import _synthetic

ROOT = Path(__file__).parents[1]
SNAPSHOT = ROOT / "tests" / "public_interface.txt"
public_names = runpy.run_path(str(Path(__file__).with_name("public_names.py")))["public_names"]

_FOR_DEVELOPERS = {"test", "oracles", "dev"}
_KEYED_BY_DATA = {"type_bytes", "skipped", "dropped"}


def _ancestry(value):
    """What an `except` clause or a comparison may rely on."""
    if isinstance(value, tuple):
        return f" = {' '.join(value)}"
    if inspect.isclass(value) and issubclass(value, Exception):
        return f" is a {', '.join(base.__name__ for base in value.__bases__)}"
    return ""


def python():
    for module, (_, entries) in public_names().items():
        prefix, first_names = "" if module == "results" else f"{module}.", {}
        for entry in entries:
            first = first_names.setdefault(id(entry.value), entry.name)
            if entry.members and first != entry.name:
                yield f"{prefix}{entry.name} = {first}"
                continue
            yield f"{prefix}{entry.name}{entry.signature}{_ancestry(entry.value)}"
            is_tuple = inspect.isclass(entry.value) and issubclass(entry.value, tuple)
            members = [f"{prefix}{entry.name}.{m.name}{m.signature}" for m in entry.members]
            yield from members if is_tuple else sorted(members)


def _usage(parameter):
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper()
    words = list(parameter.opts)
    if not parameter.is_flag:
        words.append("|".join(getattr(parameter.type, "choices", [parameter.type.name.split()[0]])))
        words += ["..."] * parameter.multiple
        words += [f"= {parameter.default}"] * (parameter.default is not None)
    return " ".join(words)


def commands():
    program = typer.main.get_command(cli.app)
    yield from (f"anygpu {_usage(parameter)}" for parameter in program.params)
    for name, command in sorted(program.commands.items()):
        usages = [_usage(parameter) for parameter in command.params]
        flags = sorted(usage for usage in usages if usage.startswith("-"))
        yield " ".join(["anygpu", name, *(usage for usage in usages if usage not in flags)])
        yield from (f"anygpu {name} {flag}" for flag in flags)


def _keys(report, path):
    if isinstance(report, list):  # a device that cannot be opened has fewer
        entries = [each for each in report if isinstance(each, dict) and "error" not in each]
        return _keys(entries[0], f"{path}[]") if entries else [path]
    if not isinstance(report, dict) or path.rpartition(".")[2] in _KEYED_BY_DATA:
        return [path]
    return [key for name in sorted(report) for key in _keys(report[name], f"{path}.{name}")]


def _report(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.run_command([*map(str, arguments), "--json"]) == 0
    return _keys(json.loads(output.getvalue()), f"{arguments[0]} ")


def json_keys():
    on_cpu = "--device", "cpu"
    yield from _report("devices")
    one_case = _checks.all_cases(_checks.Tier.DEFAULT)[:1]
    with mock.patch.object(_checks, "all_cases", return_value=one_case):
        yield from _report("check", *on_cpu)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        model = _synthetic.write_model(Path(folder, "tiny.gguf"), types="Q8_0", tokenizer=True)
        (text := Path(folder, "text.txt")).write_text("abc", encoding="utf-8")
        yield from _report("inspect", model, *on_cpu)
        yield from _report("bench", model, "--prompt", 1, "--generate", 1, "--repeats", 1, *on_cpu)
        yield from _report("perplexity", model, text, *on_cpu)


def server():
    from anygpu.serve._app import create_app
    from anygpu.serve._guard import Access
    from anygpu.serve._metrics import Metrics

    routes = create_app(mock.MagicMock(entries=[mock.Mock(sequences=1)]), Access([], []), 0).routes
    for route in sorted(routes, key=lambda route: route.path):
        yield from (f"{method} {route.path}" for method in sorted(route.methods))
    metrics = Metrics(mock.MagicMock(), int).registry.collect()
    yield from sorted(f"{m.type} {m.name}" for m in metrics if m.name.startswith("anygpu"))


def environment():
    sources = (file.read_text(encoding="utf-8") for file in (ROOT / "src").rglob("*.py"))
    yield from sorted({name for text in sources for name in re.findall(r"ANYGPU_\w+", text)})


def packaging():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"].keys() - _FOR_DEVELOPERS
    yield from (f"anygpu[{extra}]" for extra in sorted(extras))
    for group, entries in {"scripts": project["scripts"], **project["entry-points"]}.items():
        yield from (f"{group}: {name}" for name in entries)


SECTIONS = {
    section.__name__: section
    for section in (python, commands, json_keys, server, environment, packaging)
}


def pinned():
    """The snapshot's lines, by section."""
    sections = [part.splitlines() for part in SNAPSHOT.read_text(encoding="utf-8").split("\n\n")]
    return {title.removeprefix("# "): lines for title, *lines in sections}


if __name__ == "__main__":
    parts = ["\n".join([f"# {title}", *section()]) for title, section in SECTIONS.items()]
    SNAPSHOT.write_text("\n\n".join(parts) + "\n", encoding="utf-8", newline="\n")
