"""Downloading the files of one model from Hugging Face, or from the mirror in HF_ENDPOINT."""

import threading
import time
from concurrent.futures import Future, wait
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import constants, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from tqdm import tqdm  # type: ignore[import-untyped]

from anygpu.llm._errors import ModelError, ModelNotFoundError, printable
from anygpu.llm._files import hub_cache, layout
from anygpu.llm._files.progress import Progress, reporting

CONNECT_SECONDS = 10.0
# Once connected: a mirror may fetch a whole file before it answers.
ANSWER_SECONDS = 300.0
_OFFLINE_ADVICE = "`anygpu demo` needs no download"


def download(repository: str, tag: str | None, weights: bool, progress: Progress | bool) -> Path:
    """Fetch the model's files into the shared cache, and return its GGUF file or folder."""
    if constants.HF_HUB_OFFLINE:
        raise ModelNotFoundError(
            f"{repository} is neither a local path nor cached, and HF_HUB_OFFLINE is set;"
            f" {_OFFLINE_ADVICE}"
        )
    names = _list_files(repository)
    files = layout.choose_files(names, repository, tag, weights=weights)
    if not files:
        raise ModelNotFoundError(f"{repository} has no {layout.TOKENIZER}")
    if missing := [file for file in files if file not in names]:
        raise ModelNotFoundError(f"{repository} lacks the part {printable(missing[0])}")
    # Weights come from another host, which a firewall may block on its own.
    _request("HEAD", hf_hub_url(repository, files[-1]), repository)
    snapshots = set()
    with reporting(progress) as report:
        for file in files:
            snapshot = _fetch(repository, file, report).parents[file.count("/")]
            if snapshot not in snapshots:
                hub_cache.remember_listing(snapshot, names)
                snapshots.add(snapshot)
    if len(snapshots) > 1:
        raise ModelError(f"{repository} was updated during the download; try again")
    return hub_cache.entry_point(snapshots.pop(), files)


def _list_files(repository: str) -> list[str]:
    response = _request("GET", f"{constants.ENDPOINT}/api/models/{repository}", repository)
    if response.status_code in (401, 403, 404):
        raise ModelNotFoundError(
            f"{repository} is neither a local path nor a Hugging Face repository that you can read"
            f" (HTTP {response.status_code}); check the name, or set HF_TOKEN for a private one"
        )
    try:
        names = [str(entry["rfilename"]) for entry in response.json()["siblings"]]
    except (ValueError, KeyError, TypeError):
        raise ModelError(
            f"cannot download {repository}: {_host(response.url)} sent no list of files"
            f" (HTTP {response.status_code}); {_OFFLINE_ADVICE}"
        ) from None
    return [name for name in names if _stays_inside(name)]


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return str(path) == name and not (path.is_absolute() or ".." in path.parts or "\\" in name)


def _request(method: str, url: str, repository: str) -> Any:
    """One request, which must connect promptly and may then be slow.

    The client's own timeout leaves out name lookup and restarts for each address, so the request
    runs in a thread that can be left behind.
    """
    session = get_session()
    outcome: Future[Any] = Future()
    deadline: float | None = time.monotonic() + CONNECT_SECONDS

    def trace(event: str, details: dict[str, Any]) -> None:
        nonlocal deadline
        if event.endswith("connect_tcp.started") and deadline is None:  # after a redirect
            deadline = time.monotonic() + CONNECT_SECONDS
        elif event.endswith("send_request_headers.started"):
            reached_only_proxy = details["request"].method == b"CONNECT"
            deadline = deadline if reached_only_proxy else None

    def send() -> None:
        try:
            response = session.request(
                method,
                url,
                headers=build_hf_headers(library_name="anygpu"),
                timeout=ANSWER_SECONDS,
                follow_redirects=True,
                extensions={"trace": trace},
            )
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(response)

    threading.Thread(target=send, daemon=True).start()
    while not wait([outcome], timeout=0.05).done:
        if (limit := deadline) is not None and time.monotonic() > limit:
            raise _unreachable(repository, url, f"no connection in {CONNECT_SECONDS:g} s")
    if error := outcome.exception():
        raise _unreachable(repository, url, _summary(error)) from error
    return outcome.result()


def _fetch(repository: str, file: str, report: Progress) -> Path:
    class Bar(tqdm):  # type: ignore[misc]
        """Draws nothing, and passes the library's counts on."""

        def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, initial=initial, disable=True)
            self.update(0)

        def update(self, n: float = 1) -> None:
            self.n += n
            report(file, int(self.n), int(self.total or 0))

        def update_transfer(self, n: float = 1) -> None:
            """Having this method keeps the library from opening a second bar."""

        def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
            """Called on a bar that has `update_transfer`."""

    try:
        path = hf_hub_download(
            repository,
            file,
            cache_dir=hub_cache.cache_folder(),
            etag_timeout=ANSWER_SECONDS,
            library_name="anygpu",
            tqdm_class=Bar,
        )
    except Exception as error:  # the library passes on those of its HTTP and Xet clients
        cause = error.__cause__ or error  # the outer one often says only "an error happened"
        status = getattr(getattr(cause, "response", None), "status_code", None)
        reason = _summary(cause)
        if status in (401, 403):
            reason = f"access is restricted (HTTP {status}); accept its licence and set HF_TOKEN"
        raise ModelError(
            f"cannot download {printable(file)} of {repository}: {reason}; {_OFFLINE_ADVICE}"
        ) from error
    return Path(path)


def _unreachable(repository: str, url: str, reason: str) -> ModelError:
    return ModelError(
        f"{repository} is not a local path, and cannot be downloaded from {_host(url)}: {reason};"
        f" {_OFFLINE_ADVICE}"
    )


def _host(url: object) -> str:
    return urlsplit(str(url)).hostname or "HF_ENDPOINT"  # never a password that the URL holds


def _summary(error: BaseException) -> str:
    return printable(str(error).strip().partition("\n")[0] or type(error).__name__, 200)
