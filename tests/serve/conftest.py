from unittest import mock

import pytest
from scripting import Script, scripted_process
from serving import in_a_thread

from anygpu import llm
from anygpu.llm import _synthetic


def write_tiny(path, template):
    with mock.patch.object(_synthetic, "CHAT_TEMPLATE", template):
        return _synthetic.write_model(path, types="Q8_0", tokenizer=True)


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    template = "{# <think> <tool_call> #}" + _synthetic.CHAT_TEMPLATE
    return write_tiny(tmp_path_factory.mktemp("serve") / "tiny.gguf", template)


@pytest.fixture(scope="session")
def scripted(tiny_file, tmp_path_factory):
    """A server process whose model can be told what to say."""
    with scripted_process(tiny_file, tmp_path_factory.mktemp("scripted")) as server:
        yield server


@pytest.fixture
def agent(scripted):
    scripted.say(None)
    return scripted


@pytest.fixture
def kimi(tmp_path):
    """As in Kimi K2's template, a past call shows its id and not its name."""
    calls = (
        "{% for c in message.tool_calls %}<|tool_call_begin|>{{ c.id }}{{ c.function.arguments }}"
    )
    template = "{% for message in messages %}{{ message.tool_call_id }}{{ message.content }}"
    path = write_tiny(tmp_path / "kimi.gguf", template + calls + "{% endfor %};{% endfor %}")
    with scripted_process(path, tmp_path, "--sequences", "1") as server:
        yield server


@pytest.fixture(scope="session")
def model(tiny_file):
    return llm.load(tiny_file, "cpu", context=1024, sequences=2)


@pytest.fixture(scope="module")
def server(model):
    with in_a_thread(model) as server:
        yield server


@pytest.fixture
def script(model, monkeypatch):
    """Makes the model reply with a given text. Returns a list that gets each prompt."""
    original, prompts = model._reply, []

    def script(text):
        def reply(turn, *rest, **named):
            prompts.append(model.tokenizer.decode(turn.ids))
            return original(turn._replace(constraint=Script(text, turn.constraint)), *rest, **named)

        monkeypatch.setattr(model, "_reply", reply)
        return prompts

    return script
