"""Language models: load one, then generate text or chat."""

from anygpu.llm._errors import ModelError
from anygpu.llm._loading import load
from anygpu.llm._model import Model, Piece
from anygpu.llm._text import Tokenizer, load_tokenizer

__all__ = ["Model", "ModelError", "Piece", "Tokenizer", "load", "load_tokenizer"]
