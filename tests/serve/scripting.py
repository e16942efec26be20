"""A model that says what a test wants. Run as a program, this is `anygpu` with such a model."""

import contextlib
import json
import sys
from pathlib import Path

import numpy as np

END = 258  # the synthetic models' end token; those below 256 are bytes


class Script:
    """Chooses the bytes of a text, until the reply's own constraint forbids one."""

    def __init__(self, text, constraint):
        self.tokens, self.constraint = [*text.encode(), END], constraint

    def allowed(self):
        mask = self.constraint and self.constraint.allowed()
        for token in self.tokens[:1]:
            if mask is None or mask[token // 32] >> token % 32 & 1:
                return np.packbits(np.arange(512) == token, bitorder="little").view(np.uint32)
        self.tokens = []
        return mask

    def accept(self, token):
        del self.tokens[:1]
        if self.constraint:
            self.constraint.accept(token)


@contextlib.contextmanager
def scripted_process(path, folder, *flags):
    from serving import in_a_process

    flags = "--context", "2048", "--sequences", "2", *flags
    with in_a_process(path, *flags, program=(__file__, folder)) as (server, process):
        server.say = lambda text: (folder / "script").write_text(json.dumps(text))
        server.prompt = lambda: json.loads((folder / "prompt").read_text())
        server.process = process
        server.say(None)
        yield server


def main(folder, *arguments):
    from anygpu.cli import run_command
    from anygpu.llm import Model

    original = Model._reply

    def reply(model, turn, *rest, **named):
        Path(folder, "prompt").write_text(json.dumps(model.tokenizer.decode(turn.ids)))
        if (text := json.loads(Path(folder, "script").read_text())) is not None:
            turn = turn._replace(constraint=Script(text, turn.constraint))
        return original(model, turn, *rest, **named)

    Model._reply = reply
    return run_command(list(arguments))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
