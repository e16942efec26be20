from unittest import mock

import numpy as np
import pytest
from serving import in_a_thread

from anygpu import llm
from anygpu.llm import _synthetic


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("serve") / "tiny.gguf"
    with mock.patch.object(_synthetic, "CHAT_TEMPLATE", "{# <think> #}" + _synthetic.CHAT_TEMPLATE):
        return _synthetic.write_model(path, types="Q8_0", tokenizer=True)


@pytest.fixture(scope="session")
def model(tiny_file):
    return llm.load(tiny_file, "cpu", context=1024, sequences=2)


@pytest.fixture(scope="module")
def server(model):
    with in_a_thread(model) as server:
        yield server


class Script:
    def __init__(self, tokens):
        self.tokens = tokens

    def allowed(self):
        return np.packbits(np.arange(512) == self.tokens[0], bitorder="little").view(np.uint32)

    def accept(self, token):
        del self.tokens[0]


@pytest.fixture
def script(model, monkeypatch):
    """Makes the model reply with a given text. Returns a list that gets each prompt."""
    original, prompts = model._reply, []

    def script(text):
        def reply(ids, max_tokens, sampling, **rest):
            prompts.append(model.tokenizer.decode(ids))
            sampling._constraint = Script([*text.encode(), 258])
            return original(ids, max_tokens, sampling, **rest)

        monkeypatch.setattr(model, "_reply", reply)
        return prompts

    return script
