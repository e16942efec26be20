"""/v1/embeddings"""

import base64
from typing import Literal

import numpy as np

from anygpu.serve import _fields as fields
from anygpu.serve._errors import ApiError
from anygpu.serve._job import Job, Json

MOST_INPUTS = 2048


class _Request(fields.Body):
    input: fields.Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


def answer(job: Job, body: object) -> Json:
    request, tokenizer = _Request.model_validate(body), job.model._needed_tokenizer()
    ids = [
        tokenizer.encode(text, add_special=True) if isinstance(text, str) else text
        for text in fields.listed(request.input, MOST_INPUTS)
    ]
    vectors = np.asarray(job.model.embed(ids)).astype("<f4")
    if request.dimensions not in (None, width := vectors.shape[1]):
        raise ApiError(400, f"this model's embeddings have {width} dimensions", param="dimensions")
    packed = request.encoding_format == "base64"
    rows = [base64.b64encode(row.tobytes()).decode() if packed else row.tolist() for row in vectors]
    data = [{"object": "embedding", "index": at, "embedding": row} for at, row in enumerate(rows)]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, ids)))
    return {"object": "list", "model": job.model.name, "data": data, "usage": usage}
