"""Schemas as programs really write them, and damaged ones, against a server process."""

import datetime
import json
import random
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from serving import CHAT, HELLO

# Random weights would never end a string, a number or a list.
BRIEF = {ord("<"): -1000, ord('"'): 24, ord("]"): 16, ord("}"): 18, ord(","): 16, 258: 16}
DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!\.$)\d*\.?\d*$"}]}


class Colour(Enum):
    RED = "red"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


@pytest.mark.parametrize(
    "kind",
    [
        set[str],
        frozenset[Literal["a", "b"]],
        Path,
        dict[Literal["a", "b"], bool],
        dict[Colour, bool],
        dict[Annotated[str, pydantic.Field(max_length=2)], bool],
        dict[pydantic.UUID4, bool],
        pydantic.UUID4,
        pydantic.SecretStr,
        pydantic.IPvAnyAddress,
        bytes,
        Annotated[Decimal, pydantic.WithJsonSchema(DECIMAL)],
        datetime.time,
        tuple[bool, str],
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    ],
    ids=str,
)
def test_pydantics_types_get_valid_values(agent, kind):
    model = pydantic.create_model("Answer", value=kind, __config__={"extra": "forbid"})
    schema = model.model_json_schema()
    for seed in range(3):
        body = {"messages": HELLO, "json_schema": schema, "logit_bias": BRIEF, "seed": seed}
        text = agent.reply(CHAT, body)["choices"][0]["message"]["content"]
        jsonschema.validate(json.loads(text), schema)
        model.model_validate_json(text)


def test_a_set_has_no_item_twice(agent):
    members = {"type": "array", "uniqueItems": True}
    schema = {"properties": {"a": {"$ref": "#/$defs/set"}}, "$defs": {"set": members}}
    written, wanted = (
        '{"a": ["x", 1, "x", 1.0, true], "b": [2, 2]}',
        {"a": ["x", 1, True], "b": [2, 2]},
    )
    agent.say(written)
    reply = agent.reply(CHAT, {"messages": HELLO, "json_schema": schema})
    assert reply["choices"][0]["message"]["content"] == json.dumps(wanted)
    agent.say(f'<tool_call>\n{{"name": "get", "arguments": {written}}}\n</tool_call>')
    tools = [{"name": "get", "input_schema": schema}]
    body = {"messages": HELLO, "tools": tools, "tool_choice": {"type": "any"}}
    assert agent.reply("/v1/messages", body)["content"][0]["input"] == wanted
    body = {"messages": HELLO, "json_schema": members | {"minItems": 2}}
    assert "uniqueItems" in agent.refusal(CHAT, body)


def random_schema(generator, depth):
    def inner():
        return random_schema(generator, depth - 1) if depth else generator.random() < 0.8

    makers = {
        "type": lambda: generator.choice(["object", "array", "string", "integer", "boolean"]),
        "properties": lambda: {name: inner() for name in generator.sample("abc", 2)},
        "required": lambda: ["a"],
        "propertyNames": lambda: generator.choice([{"enum": ["a"]}, {"maxLength": 1}, inner()]),
        "$ref": lambda: generator.choice(["#", "#/properties/a", "#/anyOf/0", "elsewhere"]),
        "uniqueItems": lambda: True,
        "enum": lambda: [1, "a", [1, 1]],
        "pattern": lambda: generator.choice(["^a+$", "(", "(?=a)"]),
        "format": lambda: generator.choice(["path", "uuid4", "date"]),
        "discriminator": lambda: {"propertyName": "a"},
        **dict.fromkeys(("items", "additionalProperties", "not"), inner),
        **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), lambda: [inner(), inner()]),
        **dict.fromkeys(("minItems", "maxLength", "minimum"), lambda: generator.randrange(3)),
    }
    junk = [None, -1, 1e308, "", "x", [], [[]], {}, {"a": []}]
    return {
        key: generator.choice(junk) if generator.random() < 0.1 else makers[key]()
        for key in generator.sample(sorted(makers), generator.randrange(4))
    }


def test_a_random_schema_is_followed_or_refused(agent):
    followed = refused = 0
    for seed in range(200):
        schema = random_schema(random.Random(seed), 2)
        body = {"prompt": "hi", "json_schema": schema, "logit_bias": BRIEF, "seed": seed}
        status, reply = agent.ask("/v1/completions", body | {"max_tokens": 40})
        assert status == 200 or "schema" in reply["error"]["message"], (schema, reply)
        refused += status == 400
        if status == 200 and reply["choices"][0]["finish_reason"] == "stop":
            value, checker = (
                json.loads(reply["choices"][0]["text"]),
                jsonschema.Draft202012Validator,
            )
            if checker(checker.META_SCHEMA).is_valid(schema) and "$ref" not in json.dumps(schema):
                assert checker(schema).is_valid(value), (schema, value)
                followed += 1
    assert min(followed, refused) > 30
