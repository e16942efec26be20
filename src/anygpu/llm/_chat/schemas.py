"""JSON schemas: finding one's way in them, and rewriting them in terms that llguidance knows.

A rewritten schema never allows more than the given one, except for repeats in a set, which
`without_repeats` removes from the result.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from anygpu.llm._errors import ModelError

Schema = Mapping[str, Any]

DEEPEST_SCHEMA = 32
LONGEST_SCHEMA = 1 << 18
_COMBINING = ("anyOf", "oneOf", "allOf")
_HOLD_SCHEMAS = ("items", "additionalItems", "prefixItems", "additionalProperties", *_COMBINING)
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_KNOWN_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "uri"}
_KNOWN_FORMATS |= {"ipv4", "ipv6", "uuid"}
_NARROWER_FORMATS = {"ipvanyaddress": "ipv4", "uri-reference": "uri", "iri": "uri", "url": "uri"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_PATTERNS = {f"uuid{version}": _UUID % version for version in range(1, 9)} | {
    "uuid": _UUID % 4,
    "date": "^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])$",
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
}
_LOOKAROUND = re.compile(r"\(\?<?[=!]")


def _target(reference: object, root: Schema) -> object:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    found: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, list):
            found = {str(place): item for place, item in enumerate(found)}
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, Mapping) else None
    return found


def branches(schemas: Iterable[object], root: Schema) -> list[Schema]:
    """These schemas, and all that they refer to or combine for the same value."""
    found: dict[int, Schema] = {}
    waiting = list(schemas)
    while waiting:
        if isinstance(schema := waiting.pop(), Mapping) and id(schema) not in found:
            found[id(schema)] = schema
            waiting.append(_target(schema.get("$ref"), root))
            for key in _COMBINING:
                waiting += members if isinstance(members := schema.get(key), list) else ()
    return list(found.values())


def inside(schemas: Iterable[Schema], step: str | int) -> list[object]:
    """What the schemas of an object say of one key, or those of an array of one item."""
    found = []
    for schema in schemas:
        if isinstance(step, int):
            first = schema.get("prefixItems")
            is_listed = isinstance(first, list) and step < len(first)
            found.append(schema["prefixItems"][step] if is_listed else schema.get("items"))
        elif isinstance(named := schema.get("properties"), Mapping) and step in named:
            found.append(named[step])
        else:
            patterns = schema.get("patternProperties")
            found += patterns.values() if isinstance(patterns, Mapping) else ()
            found.append(schema.get("additionalProperties"))
    return found


def has_sets(schema: Schema) -> bool:
    return '"uniqueItems": true' in json.dumps(dict(schema), default=str)


def without_repeats(value: Any, root: Schema) -> Any:
    """The value, with only the first of equal items in each array that is a set.

    No grammar can tell whether an item has come before.
    """

    def cleaned(value: Any, given: list[object]) -> Any:
        schemas = branches(given, root) if isinstance(value, dict | list) else []
        if schemas and isinstance(value, dict):
            return {key: cleaned(item, inside(schemas, key)) for key, item in value.items()}
        if schemas:
            value = [cleaned(item, inside(schemas, place)) for place, item in enumerate(value)]
        if not any(schema.get("uniqueItems") is True for schema in schemas):
            return value
        distinct: dict[str, Any] = {}
        for item in value:
            distinct.setdefault(_identity(item), item)
        return list(distinct.values())

    return cleaned(value, [root])


def _identity(value: object) -> str:
    def number(text: str) -> float:  # to a schema, 1.0 is 1
        return int(real) if (real := float(text)).is_integer() else real

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)


def enforceable(schema: object) -> dict[str, Any]:
    """The schema for llguidance, after checks of its size."""
    if not isinstance(schema, Mapping):
        raise ModelError(f"a schema must be a JSON object, not {type(schema).__name__}")
    level: list[Any] = [schema]
    for _ in range(DEEPEST_SCHEMA):
        held = (each.values() if isinstance(each, Mapping) else each for each in level)
        level = [v for values in held for v in values if isinstance(v, Mapping | list | tuple)]
    if level:
        raise ModelError(f"the schema is nested deeper than the limit of {DEEPEST_SCHEMA}")
    text = json.dumps(dict(schema), allow_nan=False, ensure_ascii=False)
    if len(text) > LONGEST_SCHEMA:
        raise ModelError(f"the schema is over the limit of {LONGEST_SCHEMA >> 10} KiB")
    copy: dict[str, Any] = json.loads(text)
    _rewrite(copy, schema)
    return copy


def _rewrite(schema: object, root: Schema) -> None:
    """In place. What is malformed is left for llguidance to name."""
    if isinstance(schema, list):
        for each in schema:
            _rewrite(each, root)
    if not isinstance(schema, dict):
        return
    for key in _HOLD_SCHEMAS:
        _rewrite(schema.get(key), root)
    for key in _NAME_SCHEMAS:
        _rewrite([*named.values()] if isinstance(named := schema.get(key), dict) else None, root)
    _rewrite_format(schema)
    _rewrite_unions(schema)
    _rewrite_keys(schema, root)
    if schema.pop("uniqueItems", False) is True and schema.get("minItems", 0) not in (0, 1):
        raise ModelError("the schema cannot be enforced: uniqueItems with minItems over 1")


def _rewrite_format(schema: dict[str, Any]) -> None:
    """A format that JSON Schema does not define, such as "path", is only a note."""
    if isinstance(name := schema.get("format"), str) and name not in _KNOWN_FORMATS:
        del schema["format"]
        if name in _NARROWER_FORMATS:
            schema["format"] = _NARROWER_FORMATS[name]
        elif name in _PATTERNS:
            schema.setdefault("pattern", _PATTERNS[name])


def _rewrite_unions(schema: dict[str, Any]) -> None:
    match schema:
        case {"oneOf": list(members), "discriminator": {"propertyName": str(tag)}} if (
            "anyOf" not in schema
        ):
            # With its tag, a value matches one member at most.
            del schema["oneOf"]
            schema["anyOf"] = [{"allOf": [member, {"required": [tag]}]} for member in members]
        case {"anyOf": list(members)}:
            schema["anyOf"] = [member for member in members if _has_grammar(member)] or members


def _has_grammar(schema: object) -> bool:
    """Pydantic's Decimal is a number or a string with look-ahead; Zod's undefined is `not: {}`."""
    return not isinstance(schema, dict) or not (
        "not" in schema or _LOOKAROUND.search(str(schema.get("pattern")))
    )


def _rewrite_keys(schema: dict[str, Any], root: Schema) -> None:
    """Put `propertyNames` as properties, or as a pattern of them."""
    names = schema.get("propertyNames")
    if isinstance(names, dict) and "$ref" in names:
        names = _target(names["$ref"], root)
    if not isinstance(names, Mapping):
        return
    rules = {key: rule for key, rule in names.items() if key not in ("title", "description")}
    if rules.get("type") == "string":
        del rules["type"]
    values = schema.get("additionalProperties", True)
    replacement: dict[str, Any] | None = None
    if listed := [rules["const"]] if "const" in rules else rules.get("enum"):
        replacement = {"properties": dict.fromkeys(map(str, listed), values)}
    elif rules.keys() == {"pattern"}:
        replacement = {"patternProperties": {rules["pattern"]: values}}
    elif rules.keys() == {"format"} and str(rules["format"]) in _PATTERNS:
        replacement = {"patternProperties": {_PATTERNS[rules["format"]]: values}}
    elif rules and rules.keys() <= {"minLength", "maxLength"}:
        lengths = f"{rules.get('minLength', 0)},{rules.get('maxLength', '')}"
        replacement = {"patternProperties": {f"^.{{{lengths}}}$": values}}
    if not rules:
        del schema["propertyNames"]
    elif replacement and schema.keys().isdisjoint(("properties", "patternProperties")):
        del schema["propertyNames"]
        schema |= {**replacement, "additionalProperties": False}
