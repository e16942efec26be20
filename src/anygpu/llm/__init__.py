"""Language models: load one, then generate text, chat or embed; or fine-tune one."""

from anygpu.llm._chat.calls import ToolCall
from anygpu.llm._engine.choosing import Constraint
from anygpu.llm._errors import ContextError, ModelError
from anygpu.llm._loading import load
from anygpu.llm._model import Model
from anygpu.llm._reply import Piece, Reply
from anygpu.llm._text import Tokenizer, load_tokenizer
from anygpu.llm._training.run import Training, finetune

__all__ = [
    "Constraint",
    "ContextError",
    "Model",
    "ModelError",
    "Piece",
    "Reply",
    "Tokenizer",
    "ToolCall",
    "Training",
    "finetune",
    "load",
    "load_tokenizer",
]
