"""What the specifications ask of a reply, where the official Python clients forgive its absence."""

import json

import pytest
from serving import CHAT, HELLO, NO_END

from anygpu.serve._errors import ApiError

CALL = '<tool_call>{"name": "get", "arguments": {}}</tool_call>'


def events(server, path, body):
    lines = server.ask(path, body | {"stream": True})[1].splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def test_a_chat_says_that_nothing_was_refused(server, script):
    script("a")
    body = {"messages": HELLO, "logprobs": True}
    (whole,) = server.ask(CHAT, body)[1]["choices"]
    (streamed,) = events(server, CHAT, body)[1]["choices"]
    for part in (whole["message"], whole["logprobs"], streamed["logprobs"]):
        assert part["refusal"] is None


def test_a_completion_scores_the_chosen_token_and_has_no_usage_until_its_end(server, script):
    script("ab")
    body = {"prompt": "x", "logprobs": 0, "stream_options": {"include_usage": True}}
    *chunks, last = events(server, "/v1/completions", body)
    assert [chunk["usage"] for chunk in chunks] == [None] * 3
    assert last["usage"]["completion_tokens"] == 3
    scores = chunks[0]["choices"][0]["logprobs"]
    assert scores["top_logprobs"] == [{"a": scores["token_logprobs"][0]}]


def test_a_response_repeats_its_settings_in_every_event(server, script):
    script(CALL)
    tool, given = {"type": "function", "name": "get"}, {"top_p": 0.5, "metadata": {"run": "7"}}
    stream = events(server, "/v1/responses", {"input": "hi", "tools": [tool], **given})
    expected = given | {"temperature": 0.7, "error": None, "incomplete_details": None}
    expected["tools"] = [tool | {"parameters": None, "strict": None}]
    for event in (stream[0], stream[1], stream[-1]):
        assert {key: event["response"][key] for key in expected} == expected
    (done,) = [event for event in stream if event["type"].endswith("arguments.done")]
    assert done["name"] == "get"


@pytest.mark.parametrize(
    ("limit", "statuses"),
    [(17, ["completed", "incomplete"]), (9, ["incomplete"]), (99, ["completed", "completed"])],
)
def test_only_the_item_that_was_cut_short_is_incomplete(server, script, limit, statuses):
    script("<think>a</think>bcd")
    response = server.ask("/v1/responses", {"input": "hi", "max_output_tokens": limit})[1]
    assert [item["status"] for item in response["output"]] == statuses


def test_messages_tell_a_full_context_from_spent_tokens(server, model):
    def ask(path, length, **fields):
        messages = [{"role": "user", "content": "a" * length}]
        return server.ask(path, {"messages": messages, "logit_bias": NO_END, **fields})[1]

    two_left = model.context - 1 - ask("/v1/messages/count_tokens", 1)["input_tokens"]
    reasons = [ask("/v1/messages", two_left, max_tokens=n)["stop_reason"] for n in (2, 3)]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]


@pytest.mark.parametrize("name", ["mcp_servers", "thread", "compaction", "output_format"])
def test_messages_refuse_what_would_change_the_reply(server, name):
    status, body = server.ask("/v1/messages", {"messages": HELLO, name: {"type": "any"}})
    assert (status, body["error"]["message"]) == (400, f"{name} is not supported")


@pytest.mark.parametrize(("path", "kind"), [(CHAT, "server_error"), ("/v1/messages", "api_error")])
def test_each_api_has_its_own_name_for_our_fault(path, kind):
    assert ApiError(500, "").body(path)["error"]["type"] == kind
