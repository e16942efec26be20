"""`anygpu serve`: a model for OpenAI and Anthropic clients."""

from importlib.util import find_spec
from typing import Annotated

from typer import Option

from anygpu._errors import install_command
from anygpu.cli import _options as options
from anygpu.cli._heading import announce
from anygpu.cli._terminal import note

_NEEDED = ("fastapi", "uvicorn", "prometheus_client", "llguidance")


def serve(
    source: options.ModelSource,
    device: options.DeviceName = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    api_key: Annotated[
        str | None, Option(envvar="ANYGPU_API_KEY", help="The key that clients must send.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="A name that clients reach this machine by. May be repeated.")
    ] = None,
    queue: Annotated[int, Option(min=0, help="The most requests that wait for their turn.")] = 64,
    context: options.Context = None,
    quantize: options.Quantize = None,
    precision: options.Precision = "fast",
    cache_type: options.CacheType = None,
    gpu_memory: options.GpuMemory = None,
    sequences: options.Sequences = None,
) -> None:
    """Serve a model over HTTP to OpenAI and Anthropic clients."""
    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        raise ValueError(f"serving needs {', '.join(missing)}: {install_command('serve')}")

    from anygpu import llm
    from anygpu.serve import _process
    from anygpu.serve._app import create_app
    from anygpu.serve._guard import Access

    access = Access(api_key, [host, *(allow_host or ())])
    with _process.bound(host, port) as listener:  # a port in use shows before a long download
        if api_key is None and not _process.is_loopback(listener):
            note(f"anygpu: warning: anyone who reaches {host} can use the model; set --api-key")
        rest = quantize, precision, cache_type, gpu_memory
        model = llm.load(source, device, context, *rest, sequences=sequences)
        announce(model, with_context=True)
        app = create_app(model, access, queue)
        _process.run(app, listener, lambda url: note(f"listening on {url}"))
