"""The `anygpu` command. Each subcommand imports what it needs only when it runs."""

import gc
import os
import sys
import warnings
from typing import Annotated, Any, NoReturn

import typer

from anygpu import __version__
from anygpu._errors import DeviceError
from anygpu.cli._bench import bench
from anygpu.cli._check import check
from anygpu.cli._demo import demo
from anygpu.cli._devices import devices
from anygpu.cli._downloads import models, pull, remove
from anygpu.cli._finetune import finetune
from anygpu.cli._inspect import inspect
from anygpu.cli._kernels import kernels
from anygpu.cli._perplexity import perplexity
from anygpu.cli._run import run
from anygpu.cli._serve import serve
from anygpu.cli._terminal import note, open_missing_streams, show
from anygpu.cli._tune import tune

INTERRUPTED = 130
# A ModelError is a ValueError, and NaN logits are a FloatingPointError.
_EXPECTED = (ValueError, DeviceError, MemoryError, FloatingPointError, OSError)

app = typer.Typer(
    rich_markup_mode=None,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    run,
    serve,
    finetune,
    models,
    pull,
    remove,
    demo,
    devices,
    inspect,
    bench,
    perplexity,
    tune,
    kernels,
    check,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        show(f"anygpu {__version__}\n")
        raise typer.Exit


@app.callback()
def _before_a_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Arrays and language models on any GPU."""


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    note(f"anygpu: warning: {message}")


def run_command(arguments: list[str]) -> int:
    """The exit status. Every expected failure is one line on stderr."""
    try:
        status = typer.main.get_command(app).main(
            arguments or ["--help"], prog_name="anygpu", standalone_mode=False
        )
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "anygpu"
        note(f"anygpu: {error.format_message().rstrip('.')} (see {command} --help)")
        return 2
    except _EXPECTED as error:
        if os.environ.get("ANYGPU_TRACEBACK"):
            raise
        note(f"anygpu: {_cause(error)}")
        return 1
    return status if isinstance(status, int) else 0


def main() -> NoReturn:
    # Starting up makes many objects and little garbage, so frequent collections only delay it.
    gc.set_threshold(100_000)
    open_missing_streams()
    warnings.showwarning = _show_warning
    sys.exit(run_command(sys.argv[1:]))
