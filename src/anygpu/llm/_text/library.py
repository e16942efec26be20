"""The boundary with the `tokenizers` library."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from anygpu.llm._errors import ModelError, printable

# The library never parses control tokens. We find them, and show it this, which nobody can guess,
# so that it treats the text on each side as it would beside the real one.
PLACEHOLDER = f"\x1a{os.urandom(12).hex()}\x1a"
PICTURE_MARK = f"\x1a{os.urandom(12).hex()}\x1a"  # where a picture is, in a message's text


@contextmanager
def blaming(origin: object) -> Iterator[None]:
    """Report what the library rejects as a fault of the file that it came from."""
    try:
        yield
    except BaseException as error:
        # It raises bare Exceptions, and its panics are of a class that cannot be imported.
        if type(error) is not Exception and type(error).__name__ != "PanicException":
            raise
        raise ModelError(f"{origin} has a damaged tokenizer: {printable(error, 200)}") from None
