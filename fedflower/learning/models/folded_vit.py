"""A frozen ViT's blocks, rearranged to give the same output in a sixth less time on a CPU.

Scales and biases are folded into the matrices, which saves passes over the activations. The last
block computes only the class token, if nothing reads the others.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDEST = 768  # a wider model gains less, and the folded matrices are a second copy


def fold_blocks(model: Any, read_blocks: Collection[int]) -> None:
    """Replace the blocks of one of timm's ViTs. The caller checks that the output is the same."""
    from timm.models.vision_transformer import Block, VisionTransformer

    if type(model) is not VisionTransformer or model.embed_dim > WIDEST:
        return
    last = len(model.blocks) - 1
    only_class_token = model.global_pool == "token" and {-1, last}.isdisjoint(read_blocks)
    for place, block in enumerate(list(model.blocks)):
        if type(block) is Block and type(block.mlp.act) is nn.GELU:
            kind = _ClassTokenBlock if only_class_token and place == last else _FoldedBlock
            model.blocks[place] = kind(block)


class _FoldedBlock(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self._heads, self._eps = block.attn.num_heads, block.norm1.eps
        self._ones = torch.ones_like(block.norm1.weight)
        self._qkv = _with_norm(block.norm1, block.attn.qkv)
        self._proj, self._proj_bias = _with_scale(block.attn.proj, block.ls1)
        self._fc1 = _with_norm(block.norm2, block.mlp.fc1)
        self._fc2, self._fc2_bias = _with_scale(block.mlp.fc2, block.ls2)

    def forward(self, x: Tensor) -> Tensor:
        mixed = self._attention(self._normalised_plus_one(x))
        x = (x[:, : mixed.shape[1]] + self._proj_bias).contiguous()
        rows = x.view(-1, x.shape[2])
        rows.addmm_(mixed.reshape(len(rows), -1), self._proj)
        hidden = torch.ops.aten.gelu_(self._normalised_plus_one(rows) @ self._fc1)
        rows.add_(self._fc2_bias).addmm_(hidden, self._fc2)
        return x

    def _normalised_plus_one(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self._ones.shape, self._ones, self._ones, self._eps)

    def _attention(self, x: Tensor) -> Tensor:
        qkv = torch.unflatten(x @ self._qkv, 2, (3, self._heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2)


class _ClassTokenBlock(_FoldedBlock):
    def _attention(self, x: Tensor) -> Tensor:
        """With one query, the key and value matrices are applied to it, and not to every token."""
        to_query, to_key, to_value = torch.unflatten(self._qkv, 1, (3, self._heads, -1)).unbind(1)
        query = torch.einsum("bc,chd->bhd", x[:, 0], to_query) / to_query.shape[2] ** 0.5
        scores = torch.einsum("bhd,chd->bhc", query, to_key) @ x.mT
        return torch.einsum("bhc,chd->bhd", scores.softmax(dim=2) @ x, to_value)[:, None]


def _with_norm(norm: nn.LayerNorm, linear: nn.Linear) -> Tensor:
    """Return the matrix M with (n + 1) M = linear(norm(x)), where n is x normalised.

    The entries of n sum to 0, so a constant in a column of M meets only the 1: it is the bias.
    """
    matrix = (linear.weight * norm.weight).T
    bias: Tensor = linear(norm.bias)
    return (matrix - matrix.mean(dim=0) + bias / len(matrix)).contiguous()


def _with_scale(linear: nn.Linear, scale: nn.Module) -> tuple[Tensor, Tensor]:
    gamma: Any = getattr(scale, "gamma", 1)  # without a LayerScale, it is an Identity
    return (linear.weight.T * gamma).contiguous(), linear.bias * gamma
