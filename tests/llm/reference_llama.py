"""A Llama in NumPy float64, on weights that the `gguf` library reads and dequantizes."""

import gguf
import numpy as np


class Reference:
    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.weights = {
            tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float32)
            for tensor in reader.tensors
        }
        self.settings = {
            name: field.contents()
            for name, field in reader.fields.items()
            if name.startswith("llama.")
        }
        self.layers = self.settings["llama.block_count"]
        self.heads = self.settings["llama.attention.head_count"]
        self.size = self.settings["llama.rope.dimension_count"]
        self.window = None
        exponents = np.arange(0, self.size, 2) / self.size
        self.frequencies = self.settings["llama.rope.freq_base"] ** -exponents
        self.frequencies /= self.weights.get("rope_freqs.weight", 1)

    def _norm(self, x, name):
        eps = self.settings["llama.attention.layer_norm_rms_epsilon"]
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * self.weights[f"{name}.weight"]

    def _linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def _attention(self, h, layer):
        q, k, v = (
            self._linear(h, f"{layer}.attn_{name}").reshape(len(h), -1, self.size).swapaxes(0, 1)
            for name in "qkv"
        )
        positions = np.arange(len(h))
        turn = np.exp(1j * positions[:, None] * self.frequencies)
        q, k = ((x.copy().view(complex) * turn).view(float) for x in (q, k))
        k, v = (np.repeat(x, self.heads // len(x), axis=0) for x in (k, v))
        age = positions[:, None] - positions
        seen = (age >= 0) & (age < (self.window or len(h)))
        scores = np.where(seen, q @ k.mT / self.size**0.5, -np.inf)
        mixed = np.exp(log_softmax(scores)) @ v
        return self._linear(mixed.swapaxes(0, 1).reshape(len(h), -1), f"{layer}.attn_output")

    def logits(self, ids):
        x = self.weights["token_embd.weight"][ids].astype(np.float64)
        for layer in (f"blk.{number}" for number in range(self.layers)):
            x = x + self._attention(self._norm(x, f"{layer}.attn_norm"), layer)
            h = self._norm(x, f"{layer}.ffn_norm")
            gate, up = self._linear(h, f"{layer}.ffn_gate"), self._linear(h, f"{layer}.ffn_up")
            x = x + self._linear(gate * (1 + np.tanh(gate / 2)) / 2 * up, f"{layer}.ffn_down")
        output = "output" if "output.weight" in self.weights else "token_embd"
        return self._linear(self._norm(x, "output_norm"), output)

    def assert_greedy(self, prompt, tokens):
        chosen = self.logits([*prompt, *tokens[:-1]])[len(prompt) - 1 :].argmax(-1)
        assert tokens == chosen.tolist()


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def nmse(actual, expected):
    return ((np.asarray(actual) - expected) ** 2).sum() / (expected**2).sum()


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(512, size=count).tolist()


def tokens_of(pieces):
    return [piece.token for piece in pieces]
