"""Clip dense and sparse gradients together."""

from collections.abc import Iterable

import torch
from torch import Tensor

from netwright.embedding._gradient import coalesced
from netwright.embedding._in_backward import owner_of
from netwright.errors import ArgumentError


@torch.no_grad()
def clip_grad_norm_(
    params: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Like `torch.nn.utils.clip_grad_norm_`, but gradients may be sparse. Return the total norm.

    >>> table = nw.Embedding(100, 4, sparse=True)
    >>> table(torch.tensor([7, 7])).sum().backward()
    >>> nw.embedding.clip_grad_norm_(table.parameters(), max_norm=1.0)
    tensor(4.)
    """
    gradients = []
    for parameter in [params] if isinstance(params, Tensor) else params:
        if owner_of(parameter):
            raise ArgumentError(
                "clip_grad_norm_ got a parameter whose optimizer has in_backward=True, so it may "
                "be updated already. Leave it out, or drop in_backward."
            )
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = coalesced(parameter.grad)
            gradients.append(parameter.grad._values())
        elif parameter.grad is not None:
            gradients.append(parameter.grad)
    filled = [gradient for gradient in gradients if gradient.numel()]
    total: Tensor = torch.nn.utils.get_total_norm(filled, norm_type, error_if_nonfinite)
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for gradient in filled:
        gradient.mul_(scale.to(gradient.device))
    return total
