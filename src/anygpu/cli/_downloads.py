"""`anygpu models`, `pull` and `remove`: the models in Hugging Face's cache."""

import dataclasses
import json
from typing import Annotated

from typer import Argument

from anygpu.cli import _options as options
from anygpu.cli._terminal import note, show

HubModel = Annotated[
    str, Argument(metavar="MODEL", help="A Hugging Face name: owner/repo or owner/repo:Q4_K_M.")
]


def models(as_json: options.AsJson = False) -> None:
    """List the downloaded models."""
    from anygpu.llm._downloads import downloaded
    from anygpu.llm._errors import size_text

    found = downloaded()
    if as_json:
        show(json.dumps({"models": [*map(dataclasses.asdict, found)]}, indent=2) + "\n")
        return
    if not found:
        note("no models are downloaded; `anygpu pull owner/repo` gets one")
    width = max((len(model.name) for model in found), default=0)
    for model in found:
        size = size_text(model.file_bytes)
        show(f"{model.name:<{width}}  {size:>9}  {model.family} ({model.format})\n")


def pull(name: HubModel) -> None:
    """Download a model, once its headers show that it can run."""
    from anygpu.llm._downloads import fetch
    from anygpu.llm._files.source import HubName
    from anygpu.llm._outline import check_loadable

    if (parsed := HubName.parse(name)) is None:
        raise ValueError(f"{name} is not a Hugging Face name such as owner/repo")
    show(f"{fetch(name if parsed.explicit else f'hf:{name}', True, check_loadable).path}\n")


def remove(name: HubModel) -> None:
    """Delete a downloaded model."""
    from anygpu.llm import _downloads
    from anygpu.llm._errors import size_text

    note(f"removed {name}, which frees {size_text(_downloads.remove(name))}")
