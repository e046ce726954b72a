"""The ViT. With a sequence group, a rank holds only its own tokens, except inside attention."""

from collections.abc import Callable

import torch
from torch import nn

from deepspeed_trainer.contracts import Attention, SequenceGroup
from deepspeed_trainer.workloads.vit.patches import Patches, sinusoids


class Block(nn.Module):
    def __init__(self, patches: Patches, attention: Attention) -> None:
        super().__init__()
        settings = patches.options.model
        assert settings.sizes
        _, hidden, self._heads = settings.sizes
        self._attention = attention
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.up = nn.Linear(hidden, settings.inner_width)
        self.down = nn.Linear(settings.inner_width, hidden)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(2, (3, self._heads, -1))
        hidden = hidden + self.dropout(self.out(self._attention(*qkv.unbind(2)).flatten(2)))
        inner = nn.functional.gelu(self.up(self.feed_forward_norm(hidden)))
        result: torch.Tensor = hidden + self.dropout(self.down(inner))
        return result


class Embedding(nn.Module):
    def __init__(self, patches: Patches, hidden: int) -> None:
        super().__init__()
        self._patches = patches
        self._sinusoids: torch.Tensor | None = None
        self.projection = nn.Linear(patches.width, hidden)
        self.class_token = nn.Parameter(torch.empty(hidden)) if patches.first_patch else None
        is_learned = patches.options.model.positions == "learned"
        self.positions = nn.Embedding(patches.tokens, hidden) if is_learned else None

    def forward(self, rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """Every rank uses every weight, if to no effect, so that all reduce the same gradients."""
        hidden: torch.Tensor = self.projection(rows)
        if self.class_token is not None:
            hidden = torch.where(places[:, None] == 0, self.class_token.to(hidden.dtype), hidden)
        if self.positions is not None:
            return hidden.add(self.positions(places.clamp(max=self._patches.tokens - 1)))
        if self._sinusoids is None:
            table = sinusoids(self._patches.own, hidden.shape[2], hidden.device)
            self._sinusoids = table.to(hidden.dtype)
        return hidden + self._sinusoids


class VisionTransformer(nn.Module):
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
        own = self._patches.own
        places = torch.arange(own.start, own.stop, device=rows.device)
        hidden = self.embedding(rows, places)
        for block in self.blocks:
            hidden = block(hidden)
        pooled = 1 if self._patches.first_patch else self._patches.tokens
        read = self.norm(hidden[:, : max(1, pooled - own.start)])
        mean = self._sum(read.sum(dim=1, dtype=torch.float32) * (own.start < pooled)) / pooled
        logits: torch.Tensor = self.head(self.pooler(mean.to(read.dtype)).tanh())
        return logits

    def _attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Padding is at the end, so cutting it off masks it, and the fused kernels need no mask."""
        real = slice(self._patches.tokens)
        by_head = (part.transpose(1, 2) for part in (query, key[:, real], value[:, real]))
        return nn.functional.scaled_dot_product_attention(*by_head).transpose(1, 2)  # type: ignore[arg-type]


def training_flops(patches: Patches, classes: int, recomputes: bool) -> tuple[float, float]:
    """A sample's, of the model and of the hardware. Pixels need no gradient."""
    settings, tokens = patches.options.model, patches.tokens
    assert settings.sizes
    layers, hidden, _ = settings.sizes
    last, head = hidden * settings.inner_width, 6 * hidden * (hidden + classes)

    def forward(queries: int) -> int:
        return layers * queries * (2 * (4 * hidden**2 + 2 * last) + 4 * tokens * hidden)

    embedding, padded = 4 * patches.width * hidden, len(patches.own) * patches.share.ranks
    model = embedding * (tokens - patches.first_patch) + 3 * forward(tokens) + head
    # PyTorch runs a block again only as far as the last value that its backward pass needs.
    again = forward(padded) - 2 * layers * padded * last * (not settings.dropout)
    hardware = embedding * padded + 3 * forward(padded) + head * patches.share.ranks
    return model, hardware + again * recomputes
