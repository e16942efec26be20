"""The turns of a chat, typed in a terminal or piped in a line at a time."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from anygpu.cli._reading import piped_lines
from anygpu.cli._replies import show_reply
from anygpu.cli._terminal import note

if TYPE_CHECKING:
    from anygpu.llm import Model

_HELP = {
    "/clear": "forget the conversation",
    "/exit": "leave, as Ctrl-D does",
    "/help": "show this",
    "Ctrl-C": "stop a reply, or drop what is typed",
    "Alt-Enter": "start a new line; pasted lines stay together too",
    "Up, Ctrl-R": "recall or search earlier turns",
}


def user_message(text: str, pictures: list[dict[str, Any]]) -> dict[str, Any]:
    content = [*pictures, {"type": "text", "text": text}] if pictures else text
    return {"role": "user", "content": content}


def chat(
    model: Model,
    opening: list[dict[str, Any]],
    pictures: list[dict[str, Any]],
    sampling: dict[str, Any],
) -> None:
    """`opening` is the system message, if there is one. The `pictures` go with the first turn."""
    from anygpu.llm import ModelError

    messages, interactive = opening, sys.stdin.isatty()
    turns = _typed_turns() if interactive else piped_lines()
    if interactive:
        note("Ctrl-C stops a reply, /exit leaves, and /help shows more.")
    while True:
        # While the user types, there is time to compile for prompts of any length.
        with model._requests.warming_up() if interactive else contextlib.nullcontext():
            turn = next(turns, "/exit")
        command = turn.strip()
        if command == "/exit":
            return
        if command == "/clear":
            messages = opening
        elif command == "/help":
            for keys, effect in _HELP.items():
                note(f"{keys:<12}{effect}")
        elif interactive and re.fullmatch("/[a-z?]+", command):
            note(f"there is no command {command}; /help lists them")
        elif command:
            # The first line of a pasted block keeps its indentation.
            content = turn.rstrip().lstrip("\n") if "\n" in command else command
            asked = [*messages, user_message(content, pictures * (messages is opening))]
            texts: list[str] = []
            try:
                show_reply(model.chat(asked, **sampling), texts, sampling["max_tokens"])
            except (KeyboardInterrupt, ModelError) as error:
                if not interactive:
                    raise
                if isinstance(error, ModelError):
                    note(f"anygpu: {error} (/clear forgets the conversation)")
            if texts:
                messages = [*asked, {"role": "assistant", "content": "".join(texts)}]


def _typed_turns() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.filters import is_searching
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.keys import Keys
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    @keys.add("c-j", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        # Not every terminal marks a paste. Unlike typing, it has more keys waiting behind Enter.
        queue = event.key_processor.input_queue
        if queue and queue[0].key == Keys.ControlJ and event.data == "\r":
            queue.popleft()  # the second half of CR LF
        waiting = {press.key for press in queue}
        if waiting - {Keys.CPRResponse, Keys.ControlJ, Keys.ControlD}:
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-c", filter=~is_searching)
    def drop(event: KeyPressEvent) -> None:
        if event.current_buffer.text:
            event.current_buffer.reset()
        else:
            event.app.exit(exception=KeyboardInterrupt)

    # Stdout is for replies, unless it is the only way to the screen.
    screen = sys.stdout if sys.stdout.isatty() and not sys.stderr.isatty() else sys.stderr
    session: PromptSession[str] = PromptSession(key_bindings=keys, output=create_output(screen))
    with contextlib.suppress(EOFError):
        while True:
            yield session.prompt("> ")
