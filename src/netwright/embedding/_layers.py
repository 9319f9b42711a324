"""Drop-in subclasses of PyTorch's embedding layers.

Exporters, tracers and function transforms see PyTorch's own operators.
"""

from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netwright._private.torch.dtensors import local_of
from netwright.embedding._cpu._buffers import prefer_huge_pages
from netwright.embedding._dispatch import argument_error, is_plain, look_up, pool_alone
from netwright.embedding._hashing import hashed_rows
from netwright.embedding._placement import draw_normal
from netwright.errors import ArgumentError

Strategy = Literal["auto", "direct", "sorted"]


class _Layer(nn.Module):
    weight: Tensor
    padding_idx: int | None
    strategy: str

    def __init__(self, *args: Any, strategy: Strategy = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.strategy = _checked(strategy)

    def reset_parameters(self) -> None:
        if local_of(self.weight) is self.weight:
            prefer_huge_pages(self.weight)
            super().reset_parameters()  # type: ignore[misc]
        else:  # PyTorch's would give every rank the same rows
            draw_normal(self.weight, self.padding_idx)

    @classmethod
    def from_pretrained(cls, *args: Any, strategy: Strategy = "auto", **kwargs: Any) -> Self:
        """Like PyTorch's, with a strategy."""
        layer: Self = super().from_pretrained(*args, **kwargs)  # type: ignore[misc]
        layer.strategy = _checked(strategy)
        return layer


class Embedding(_Layer, nn.Embedding):
    """`torch.nn.Embedding` with a faster, deterministic backward pass.

    Args:
        *args: Those of `torch.nn.Embedding`.
        strategy: How ids are grouped by row: "direct", "sorted", or "auto" to pick the faster.
            It never changes a result.

    >>> table = nw.Embedding(1000, 16)
    >>> table(torch.tensor([[3, 7, 3]])).shape
    torch.Size([1, 3, 16])
    """

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if not torch.jit.is_scripting():
            out = look_up(self, weight, input)
            if out is not None:
                return out
        return F.embedding(
            input,
            weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )


class EmbeddingBag(_Layer, nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` with a faster, deterministic backward pass.

    Args:
        *args: Those of `torch.nn.EmbeddingBag`.
        strategy: How ids are grouped by row: "direct", "sorted", or "auto" to pick the faster.
            It never changes a result.

    >>> table = nw.EmbeddingBag(1000, 16, mode="sum")
    >>> table(torch.tensor([3, 7, 3, 9]), offsets=torch.tensor([0, 3])).shape
    torch.Size([2, 16])
    """

    __constants__ = [*nn.EmbeddingBag.__constants__, "hashed"]  # noqa: RUF012
    hashed = False  # a collection sets it

    def extra_repr(self) -> str:
        return super().extra_repr() + (", hashed=True" if self.hashed else "")

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        weight = self.weight
        if self.hashed:
            input = hashed_rows(input, weight.shape[0], self.padding_idx)
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
            if is_plain(weight, input) and not argument_error(
                self, weight, input, offsets, per_sample_weights
            ):
                return pool_alone("EmbeddingBag", self, weight, input, offsets, per_sample_weights)
        out = F.embedding_bag(
            input,
            weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            per_sample_weights,
            False,
            self.padding_idx,
        )
        # With `include_last_offset`, some of PyTorch's kernels give the last bag the ids past it.
        return (
            out[: offsets.size(0) - 1] if self.include_last_offset and offsets is not None else out
        )


def swap(model: nn.Module) -> int:
    """Turn a model's embedding layers into ours, in place, and return how many there were.

    Parameters, hooks and references to the layers stay. Subclasses are left alone, since some
    compute something else.

    >>> model = torch.nn.Sequential(torch.nn.Embedding(1000, 16), torch.nn.Linear(16, 1))
    >>> nw.embedding.swap(model)
    1
    """
    ours: dict[type, type] = {nn.Embedding: Embedding, nn.EmbeddingBag: EmbeddingBag}
    layers: list[Any] = [module for module in model.modules() if type(module) in ours]
    for layer in layers:
        layer.__class__ = ours[type(layer)]
        layer.strategy = "auto"
    return len(layers)


def _checked(strategy: str) -> str:
    if strategy not in ("auto", "direct", "sorted"):
        raise ArgumentError(f"strategy is {strategy!r}. Choose 'auto', 'direct' or 'sorted'.")
    return strategy
