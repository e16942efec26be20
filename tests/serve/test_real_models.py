"""The official clients against server processes with real weights."""

from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from converted_models import converted
from serving import in_a_process

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore:deprecated")]
QUESTION = "What is the capital of France?"
ASKING = {"model": "any", "messages": [{"role": "user", "content": QUESTION}], "max_tokens": 40}


class Place(pydantic.BaseModel, extra="forbid"):
    city: Literal["London", "Paris", "Rome"]


@pytest.fixture(scope="module")
def server():
    path = converted("smollm2-q8_0")
    flags = "--context", "1024", "--sequences", "4", "--api-key", "secret"
    with in_a_process(path, *flags) as (server, _):
        yield server


def test_openai(server):
    client = server.openai()
    chat = client.chat.completions
    text = chat.create(**ASKING, temperature=0).choices[0].message.content
    chunks = chat.create(**ASKING, temperature=0, stream=True)
    assert "Paris" in text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert client.responses.create(model="any", input=QUESTION, temperature=0).output_text == text
    counting = client.completions.create(model="any", prompt="1, 2, 3,", stop=", 7", temperature=0)
    assert counting.choices[0].text == " 4, 5, 6"
    parsed = chat.parse(**ASKING, temperature=0, response_format=Place)
    assert parsed.choices[0].message.parsed == Place(city="Paris")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_anthropic(server):
    messages, asking = server.anthropic().messages, {**ASKING, "extra_body": {"temperature": 0}}
    whole = messages.create(**asking)
    with messages.stream(**asking) as stream:
        assert stream.get_final_text() == whole.content[0].text
    assert "Paris" in whole.content[0].text and whole.stop_reason == "end_turn"
    tools = [{"name": "show", "input_schema": Place.model_json_schema()}]
    (call,) = messages.create(**asking, tools=tools, tool_choice={"type": "any"}).content
    assert (call.name, call.input) == ("show", {"city": "Paris"})


def test_embeddings():
    pytest.importorskip("transformers")  # the sign that downloads are wanted
    with in_a_process("sentence-transformers/all-MiniLM-L6-v2") as (server, _):
        texts = ["A cat sat.", "A kitten was sitting.", "Interest rates rose."]
        # The client asks for base64 and decodes it later than its strict check would allow.
        client = server.openai()
        client._strict_response_validation = False
        vectors = np.array(
            [row.embedding for row in client.embeddings.create(model="any", input=texts).data]
        )
    same, near, far = vectors @ vectors[0]
    assert vectors.shape == (3, 384) and same == pytest.approx(1, abs=1e-3) and near > far + 0.3
