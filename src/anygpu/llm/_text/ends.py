"""The tokens that end a reply, known by their text.

A file often declares only one of a model's end tokens. These are the ones that llama.cpp stops at.
"""

from collections.abc import Container

_OF_A_TURN = (
    *("<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
    *("<end_of_turn>", "<turn|>", "<end_of_utterance>", "<EOT>", "_<EOT>", "[EOT]", "[e~["),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
)
_OF_A_TEXT = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# A model that fills in code writes one of these once it has gone on to the next file.
_OF_A_FILE = (
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    *("<|file_sep|>", "<|plamo:file_separator|>"),
)
ALL_END_TOKENS = frozenset((*_OF_A_TURN, *_OF_A_TEXT, *_OF_A_FILE))


def end_tokens(vocabulary: Container[str]) -> set[str]:
    found = {text for text in ALL_END_TOKENS if text in vocabulary}
    if found & {"<|return|>", "<|flush|>"}:  # there it only closes one channel of the reply
        found.discard("<|end|>")
    if found & {"<eos>", "<|tool_response>"}:  # in Gemma's vocabularies it is HTML's tag
        found.discard("</s>")
    return found
