"""The command that writes a synthetic model."""

import argparse

from anygpu.llm._errors import ModelError
from anygpu.llm._synthetic import MIXES, SHAPES, TYPES, write_model


def _main() -> None:
    parser = argparse.ArgumentParser(description="Write a GGUF model with random weights.")
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("path")
    parser.add_argument("--types", nargs="+", choices=(*TYPES, *MIXES))
    parser.add_argument("--layers", type=int, help="fewer layers, for a quick check")
    parser.add_argument("--tokenizer", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    try:
        write_model(**vars(parser.parse_args()))
    except (ModelError, OSError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    _main()
