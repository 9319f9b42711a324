"""Tell the gradients that `accumulate` averaged from those of a stray backward pass.

Editing a gradient, as clipping does, runs no hook, and so leaves it as averaged as it was.
"""

import weakref
from collections.abc import Collection, Sequence

from torch import Tensor

from netwright._private.torch.dtensors import local_of
from netwright.parallel._tree import Gradients


class _Hook:
    """Lives as long as its parameter, which holds it."""

    needs_grad = False  # so a table may defer its gradient
    has_run = False  # since the gradient was last averaged

    def __call__(self, _: Tensor) -> None:
        self.has_run = True


_hooks: weakref.WeakValueDictionary[int, _Hook] = weakref.WeakValueDictionary()  # by parameter id


def left_over(parameters: Sequence[Tensor], gradients: Gradients) -> set[int]:
    """Return the keys of the gradients that still hold what a stray backward pass gave."""
    return {
        key
        for key, gradient in gradients.items()
        if (hook := _hooks.get(id(parameters[key]))) and hook.has_run and not _is_zero(gradient)
    }


def mark_averaged(parameters: Sequence[Tensor], but: Collection[int]) -> None:
    for key, parameter in enumerate(parameters):
        if (hook := _hooks.get(id(parameter))) is None:
            if not parameter.requires_grad:
                continue
            hook = _hooks[id(parameter)] = _Hook()
            parameter.register_post_accumulate_grad_hook(hook)
        hook.has_run = key in but


def is_averaged(parameter: Tensor) -> bool:
    return (hook := _hooks.get(id(parameter))) is not None and not hook.has_run


def _is_zero(gradient: Tensor) -> bool:
    values = local_of(gradient)
    return not (values.coalesce().values() if values.is_sparse else values).any()
