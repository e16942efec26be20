"""The library's tokenizer from a tokenizer.json, with a large model's merges left to a `Merger`."""

import itertools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from anygpu.llm._files.reading import parse_object, read_text
from anygpu.llm._text import merging
from anygpu.llm._text.library import PLACEHOLDER

_OPTIONS = ("unk_token", "fuse_unk", "byte_fallback", "ignore_merges")
_RARE_OPTIONS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
_USUAL_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False)


class Described(NamedTuple):
    backend: Any
    merger: merging.Merger | None
    size: int  # without the added tokens
    piece: Callable[[int], str | None]
    unknown_id: int | None


def read_description(path: Path, named: Iterable[str], listed: list[dict[str, Any]]) -> Described:
    """`named` are the tokens that will be looked up by their text.

    `listed` are the added tokens that other files describe, some perhaps only in part.
    """
    from tokenizers import Tokenizer

    text = read_text(path)
    with merging.no_collections():
        description = parse_object(text, path)
    changed = _add_tokens(description, listed)
    if not _is_large_and_plain(description):
        backend = Tokenizer.from_str(json.dumps(description) if changed else text)
        size = backend.get_vocab_size(with_added_tokens=False)
        return Described(
            backend, None, size, backend.id_to_token, _unknown_id(description, backend)
        )

    model = description["model"]
    ids, listed = model["vocab"], model["merges"]
    spaced = isinstance(listed[0], str)
    merges = merging.spaced_merges(listed, ids, path) if spaced else merging.paired_merges(listed)
    options = {key: model[key] for key in _OPTIONS if model.get(key) is not None}
    merger = merging.Merger(ids, merges, path, **options)
    added = {token["content"]: token["id"] for token in description["added_tokens"]}
    wanted = {name: ids[name] for name in (*named, str(model.get("unk_token"))) if name in ids}
    unused = max(itertools.chain(ids.values(), added.values())) + 1
    symbols = merger.symbols() | wanted | added | {PLACEHOLDER: unused}
    speller = model | {"vocab": symbols, "merges": [], "ignore_merges": False}
    backend = Tokenizer.from_str(json.dumps(description | {"model": speller}))
    pieces = {number: piece for piece, number in (ids | added).items()}
    return Described(backend, merger, len(ids), pieces.get, _unknown_id(description, backend))


def _add_tokens(description: dict[str, Any], listed: list[dict[str, Any]]) -> bool:
    """As in transformers, a new token gets the next id, whatever number its file gives it."""
    try:
        added = {token["content"]: token for token in description["added_tokens"]}
        ids = description["model"]["vocab"]
        if isinstance(ids, list):
            ids = {piece: number for number, (piece, _) in enumerate(ids)}
        fresh = itertools.count(max([len(ids), *(token["id"] + 1 for token in added.values())]))
        before = list(added.values())
        for token in listed:
            if (text := token["content"]) not in added:
                number = ids[text] if text in ids else next(fresh)
                added[text] = _USUAL_FLAGS | {"id": number, "normalized": not token.get("special")}
            added[text] = added[text] | token
    except (KeyError, TypeError, ValueError):
        return False  # damage is left for the library to judge
    description["added_tokens"] = list(added.values())
    return bool(description["added_tokens"] != before)


def _unknown_id(description: dict[str, Any], backend: Any) -> int | None:
    """Unigram models give its number, and the others its text."""
    model = description["model"]
    text = model.get("unk_token")
    found = backend.token_to_id(text) if isinstance(text, str) else model.get("unk_id")
    return found if isinstance(found, int) else None


def _is_large_and_plain(description: dict[str, Any]) -> bool:
    """Anything else, damage included, is left for the library to judge."""
    model, added = description.get("model"), description.get("added_tokens")
    if not isinstance(model, dict) or model.get("type") != "BPE":
        return False
    ids, merges = model.get("vocab"), model.get("merges")
    return (
        not any(map(model.get, _RARE_OPTIONS))
        and type(model.get("ignore_merges", False)) is bool
        and isinstance(ids, dict)
        and len(ids) >= merging.SMALL_VOCABULARY
        and _are(int, ids.values())
        and min(ids.values()) >= 0
        and isinstance(merges, list)
        and (_are(str, merges) or _are_pairs(merges))
        and isinstance(added, list)
        and _numbered_as_the_library_would(added, ids)
    )


def _are(kind: type, values: Iterable[Any]) -> bool:
    return set(map(type, values)) == {kind}


def _are_pairs(merges: list[Any]) -> bool:
    halves = itertools.chain.from_iterable(merges)
    return _are(list, merges) and set(map(len, merges)) == {2} and _are(str, halves)


def _numbered_as_the_library_would(added: list[Any], ids: dict[str, int]) -> bool:
    fresh = itertools.count(len(ids))
    return all(
        isinstance(token, dict)
        and isinstance(text := token.get("content"), str)
        and token.get("id") == (ids[text] if text in ids else next(fresh))
        for token in added
    )
