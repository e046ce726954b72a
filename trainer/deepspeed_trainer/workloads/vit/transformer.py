"""The ViT. With sequence parallelism a rank holds only its tokens, except inside attention."""

from collections.abc import Callable

import torch
from torch import nn

from deepspeed_trainer.contracts import Attention, SequenceGroup
from deepspeed_trainer.workloads.vit.patches import Patches, sinusoids


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, patches: Patches, attention: Attention) -> None:
        super().__init__()
        settings = patches.options.model
        assert settings.sizes
        _, hidden, self._heads = settings.sizes
        self._attention = attention
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.up = nn.Linear(hidden, settings.intermediate_size)
        self.down = nn.Linear(settings.intermediate_size, hidden)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(2, (3, self._heads, -1))
        hidden = hidden + self.dropout(self.out(self._attention(*qkv.unbind(2)).flatten(2)))
        inner = nn.functional.gelu(self.up(self.feed_forward_norm(hidden)))
        result: torch.Tensor = hidden + self.dropout(self.down(inner))
        return result


class Embedding(nn.Module):
    """Projects patches, and adds the class token and the position embeddings."""

    def __init__(self, patches: Patches, hidden: int) -> None:
        super().__init__()
        self._patches = patches
        self._sinusoids: torch.Tensor | None = None
        self.projection = nn.Linear(patches.width, hidden)
        self.class_token = nn.Parameter(torch.empty(hidden)) if patches.first_patch else None
        is_learned = patches.options.model.positions == "learned"
        self.positions = nn.Embedding(patches.tokens, hidden) if is_learned else None

    def forward(self, rows: torch.Tensor, token_indices: torch.Tensor) -> torch.Tensor:
        """Embed the local tokens.

        Every rank uses every weight, even to no effect, so that all reduce the same gradients.
        """
        hidden: torch.Tensor = self.projection(rows)
        if self.class_token is not None:
            hidden = torch.where(
                token_indices[:, None] == 0, self.class_token.to(hidden.dtype), hidden
            )
        if self.positions is not None:
            return hidden.add(self.positions(token_indices.clamp(max=self._patches.tokens - 1)))
        if self._sinusoids is None:
            table = sinusoids(self._patches.local, hidden.shape[2], hidden.device)
            self._sinusoids = table.to(hidden.dtype)
        return hidden + self._sinusoids


class VisionTransformer(nn.Module):
    """A ViT that classifies from its class token, or from the mean of its tokens."""

    def __init__(self, patches: Patches, classes: int, group: SequenceGroup | None = None) -> None:
        super().__init__()
        assert patches.options.model.sizes
        layers, hidden, _ = patches.options.model.sizes
        self._patches = patches
        self._sum: Callable[[torch.Tensor], torch.Tensor] = group.sum if group else lambda x: x
        attention = group.across(self._attend) if group else self._attend
        self.embedding = Embedding(patches, hidden)
        self.blocks = nn.ModuleList(Block(patches, attention) for _ in range(layers))
        self.norm = nn.LayerNorm(hidden)
        self.pooler, self.head = nn.Linear(hidden, hidden), nn.Linear(hidden, classes)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        local = self._patches.local
        token_indices = torch.arange(local.start, local.stop, device=rows.device)
        hidden = self.embedding(rows, token_indices)
        for block in self.blocks:
            hidden = block(hidden)
        pooled = 1 if self._patches.first_patch else self._patches.tokens
        normed = self.norm(hidden[:, : max(1, pooled - local.start)])
        # A rank with no token to pool adds zeros, which keeps its backward pass like the others'.
        scale = 1 if local.start < pooled else 0
        mean = self._sum(normed.sum(dim=1, dtype=torch.float32) * scale) / pooled
        logits: torch.Tensor = self.head(self.pooler(mean.to(normed.dtype)).tanh())
        return logits

    def _attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Attend without a mask, for the fused kernels. Padding is last, so it is sliced off."""
        unpadded = slice(self._patches.tokens)
        by_head = (part.transpose(1, 2) for part in (query, key[:, unpadded], value[:, unpadded]))
        return nn.functional.scaled_dot_product_attention(*by_head).transpose(1, 2)  # type: ignore[arg-type]


def training_flops(patches: Patches, classes: int, recomputes: bool) -> tuple[float, float]:
    """Return a sample's model FLOPs and hardware FLOPs. The pixels need no gradient."""
    settings, tokens = patches.options.model, patches.tokens
    assert settings.sizes
    layers, hidden, _ = settings.sizes
    mlp_weights = hidden * settings.intermediate_size
    head = 6 * hidden * (hidden + classes)

    def forward(queries: int) -> int:
        return layers * queries * (2 * (4 * hidden**2 + 2 * mlp_weights) + 4 * tokens * hidden)

    embedding = 4 * patches.width * hidden
    padded = len(patches.local) * patches.share.ranks
    model = embedding * (tokens - patches.first_patch) + 3 * forward(tokens) + head
    # PyTorch reruns a block only up to the last value that the backward pass needs.
    recomputed = forward(padded)
    if not settings.dropout:
        recomputed -= 2 * layers * padded * mlp_weights
    hardware = embedding * padded + 3 * forward(padded) + head * patches.share.ranks
    return model, hardware + recomputed if recomputes else hardware
