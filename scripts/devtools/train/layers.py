"""The transformer block of both models: Llama's, with or without its causal mask."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

ROPE_BASE = 100_000.0
NORM_EPSILON = 1e-5


class Projection(nn.Module):
    """Stored as [inputs, outputs], so that it exports as one MatMul with no Transpose."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) * gain * inputs**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight


class Block(nn.Module):
    def __init__(self, width: int, heads: int, inner: int, norm: type[nn.Module]) -> None:
        super().__init__()
        self.heads, self.head_size = heads, width // heads
        # The names are GGUF's.
        self.attn_norm = norm(width, eps=NORM_EPSILON)
        self.attn_q = Projection(width, width, gain=0.5)
        self.attn_k = Projection(width, width, gain=0.5)
        self.attn_v = Projection(width, width)
        self.attn_output = Projection(width, width, gain=0.5)
        self.ffn_norm = norm(width, eps=NORM_EPSILON)
        self.ffn_gate = Projection(width, inner)
        self.ffn_up = Projection(width, inner)
        self.ffn_down = Projection(inner, width, gain=0.5)

    def forward(self, x: Tensor, rope: tuple[Tensor, Tensor], key_bias: Tensor | None) -> Tensor:
        """Attention is causal where there is no `key_bias`."""
        normed = self.attn_norm(x)
        query, key = self.query_and_key(normed, rope)
        value = self.by_head(self.attn_v(normed))
        if key_bias is None:
            mixed = scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            # Written out: the fused operator exports with guards that would hide a NaN.
            scores = (query * self.head_size**-0.5) @ key.transpose(2, 3)
            mixed = (scores + key_bias).softmax(-1) @ value
        x = x + self.attn_output(mixed.transpose(1, 2).flatten(2))
        normed = self.ffn_norm(x)
        return x + self.ffn_down(silu(self.ffn_gate(normed)) * self.ffn_up(normed))

    def query_and_key(self, normed: Tensor, rope: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        query, key = self.by_head(self.attn_q(normed)), self.by_head(self.attn_k(normed))
        return rotate(query, *rope), rotate(key, *rope)

    def by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, self.head_size)).transpose(1, 2)


def rope_frequencies(head_size: int) -> Tensor:
    return (ROPE_BASE ** -(torch.arange(0, head_size, 2) / head_size)).repeat(2)


def rope_tables(tokens: int, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    angles = torch.arange(tokens).float()[:, None] * frequencies
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], dim=-1) * sin
