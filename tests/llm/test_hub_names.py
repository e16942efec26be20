"""Hugging Face names, against a mock of the hub on the loopback interface."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from model_files import write_folder, write_gguf

import anygpu
from anygpu.llm._errors import ModelError
from anygpu.llm._files import hub, open_checkpoint
from anygpu.llm._text import load_tokenizer

NAME = "owner/model"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mock = self.server
        mock.requests.append((self.command, self.path))
        time.sleep(mock.delay)
        files = {p.relative_to(mock.root).as_posix(): p for p in mock.root.rglob("*.*")}
        name = self.path.removeprefix(f"/{NAME}/resolve/main/")
        if self.path == f"/api/models/{NAME}":
            self.reply(200, json.dumps({"siblings": [{"rfilename": n} for n in files]}).encode())
        elif name in mock.redirects:
            self.reply(302, b"", Location=mock.redirects[name])
        elif name in files and name not in mock.forbidden:
            self.reply(200, files[name].read_bytes())
        else:
            self.reply(403 if name in files else 404, b"")

    do_HEAD = do_GET

    def reply(self, status, body, **headers):
        self.send_response(status)
        headers |= {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": "a" * 40}
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def point_at(endpoint, monkeypatch):
    """What HF_ENDPOINT would have done when the library was imported."""
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)


def loopback_only(host, *args, look_up=socket.getaddrinfo, **options):
    assert host == "127.0.0.1", f"the test tried to reach {host}"
    return look_up(host, *args, **options)


@pytest.fixture
def mock(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.delay = tmp_path / "repository", 0
    server.requests, server.redirects, server.forbidden = [], {}, set()
    server.root.mkdir()
    monkeypatch.chdir(tmp_path)
    point_at(f"http://127.0.0.1:{server.server_port}", monkeypatch)
    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def silent_port():
    """It never answers, so a TLS handshake with it never ends."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def fetched(mock):
    paths = [path for method, path in mock.requests if method == "GET"]
    return {path.partition("/resolve/main/")[2] for path in paths if "/resolve/" in path}


def test_only_needed_files_are_fetched_and_only_once(mock):
    write_folder(mock.root, shards=2)
    needed = {path.name for path in mock.root.iterdir()}
    for extra in ("pytorch_model.bin", "modeling.py", "consolidated.safetensors", "m.gguf"):
        (mock.root / extra).write_text("unwanted")
    reports = {}
    checkpoint = open_checkpoint(NAME, lambda name, *counts: reports.update({name: counts}))
    assert (checkpoint.name, len(checkpoint.tensors)) == (NAME, 4)
    assert fetched(mock) == needed
    assert reports == {name: ((mock.root / name).stat().st_size,) * 2 for name in needed}
    mock.requests.clear()
    assert open_checkpoint(NAME).path == checkpoint.path
    assert not mock.requests


def test_the_bar_is_on_stderr(mock, capsys):
    write_folder(mock.root)
    open_checkpoint(NAME)
    out, err = capsys.readouterr()
    assert not out and "model.safetensors" in err


def test_a_cached_model_needs_no_heavy_import(mock):
    write_folder(mock.root)
    open_checkpoint(NAME, False)
    script = (
        "import sys; from anygpu.llm import _files, _text;"
        f"_text.tokenizer_of(_files.open_checkpoint({NAME!r}));"
        "print({'huggingface_hub.file_download', 'gguf', 'jinja2', 'rich'} & set(sys.modules))"
    )
    environment = {
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
        "HF_ENDPOINT": constants.ENDPOINT,
        "PYTHONPATH": str(Path(anygpu.__file__).parents[1]),
    }
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment)
    assert output.strip() == b"set()"


def test_a_tokenizer_needs_no_weights_and_does_not_pass_for_the_model(mock):
    write_folder(mock.root)
    assert len(load_tokenizer(NAME, progress=False).encode("hi")) == 2
    assert "model.safetensors" not in fetched(mock)
    assert len(open_checkpoint(NAME, False).tensors) == 4


def test_a_partly_cached_model_is_completed(mock):
    write_folder(mock.root)
    config = open_checkpoint(NAME, False).path / "tokenizer_config.json"
    config.unlink()
    open_checkpoint(NAME, False)
    assert config.exists()


def test_a_tag_picks_a_gguf_file(mock):
    for name in ("m-Q4_K_M", "m-Q6_K", "m-Q6_K_L", "m-BF16", "m.f16", "mmproj-F16"):
        write_gguf(mock.root / f"{name}.gguf", {"general.name": name})
    for tag, name in [(":q6_k", "m-Q6_K"), (":F16", "m.f16"), ("", "m-Q4_K_M")]:
        mock.requests.clear()
        assert open_checkpoint(NAME + tag, False).name == name
        assert fetched(mock) == {f"{name}.gguf"}
    with pytest.raises(FileNotFoundError, match=r"no Q2_K file; it has m-BF16\.gguf"):
        open_checkpoint(f"{NAME}:Q2_K")


def test_a_split_model_in_a_subfolder(mock):
    (mock.root / "Q8_0").mkdir()
    tensors = {name: np.ones(4, np.float32) for name in "ab"}
    write_gguf(mock.root / "Q8_0" / "m-Q8_0.gguf", {}, tensors, split_max_tensors=1)
    assert list(open_checkpoint(f"{NAME}:Q8_0", False).tensors) == ["a", "b"]


def test_pickles_are_refused_before_any_download(mock):
    (mock.root / "pytorch_model.bin").write_text("pickle")
    with pytest.raises(ModelError, match="pickled"):
        open_checkpoint(NAME)
    assert not fetched(mock)


def test_unknown_and_gated_repositories(mock):
    with pytest.raises(FileNotFoundError, match="neither a local path nor a Hugging Face"):
        open_checkpoint("owner/typo")
    write_folder(mock.root)
    mock.forbidden.add("config.json")
    with pytest.raises(ModelError, match=r"restricted.*HF_TOKEN"):
        open_checkpoint(NAME, False)


@pytest.mark.parametrize(
    "source",
    ["", "typo", "./a/b", "a/b/c", "a/b.gguf", "~nobody-here/b", "repository/x", Path("a/b")],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(mock, source):
    with pytest.raises(FileNotFoundError) as caught:
        open_checkpoint(source)
    assert isinstance(caught.value, ModelError) and not mock.requests


def test_a_prefix_settles_a_clash_with_a_local_folder(mock):
    write_folder(mock.root)
    Path("owner").mkdir()
    with pytest.raises(ModelError, match=f"write hf:{NAME}"):
        open_checkpoint(NAME)
    assert open_checkpoint(f"hf:{NAME}", False).name == NAME


def test_offline_mode(mock, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=r"HF_HUB_OFFLINE.*anygpu demo"):
        open_checkpoint(NAME)


@pytest.mark.parametrize("fault", ["refused", "stalled", "stalled storage"])
def test_no_connection_fails_promptly(mock, silent_port, monkeypatch, fault):
    assert hub.CONNECT_SECONDS <= 12
    monkeypatch.setattr(hub, "CONNECT_SECONDS", 0.5)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 300)
    write_folder(mock.root)
    if fault == "refused":
        mock.shutdown()
        mock.server_close()
    elif fault == "stalled":
        point_at(f"https://127.0.0.1:{silent_port}", monkeypatch)
    else:
        mock.redirects["model.safetensors"] = f"https://127.0.0.1:{silent_port}/weights"
    start = time.monotonic()
    with pytest.raises(ModelError, match=r"cannot be downloaded.*anygpu demo"):
        open_checkpoint(NAME)
    assert time.monotonic() - start < 5


def test_a_slow_mirror_is_waited_for(mock, monkeypatch):
    write_gguf(mock.root / "m.gguf")
    monkeypatch.setattr(hub, "CONNECT_SECONDS", 0.4)
    mock.delay = 0.5
    assert open_checkpoint(NAME, False).name == "m"
