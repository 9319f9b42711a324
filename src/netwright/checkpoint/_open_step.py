"""What a script has done since its last `step()`, for a save that comes before the next one.

A resume starts at the top of the loop. So a step that was trained must be counted, and a batch
that was only drawn must be drawn again.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.nn.parameter import is_lazy

from netwright._state._internal import Inventory, optimizers


class OpenStep:
    """Counts backward passes, at the first and the last parameter that each optimizer trains."""

    def __init__(self, held: Inventory, on_backward: Callable[[], None]) -> None:
        self._on_backward = on_backward
        self._hooks = []
        for optimizer in held.optimizers.values():
            trained = [
                p for p in optimizers.parameters_of(optimizer) if p.requires_grad and not is_lazy(p)
            ]
            ends = trained[:1] + trained[-1:]
            self._hooks += [p.register_post_accumulate_grad_hook(self._count) for p in ends]
        self._loaders = [part for part in held.by_path.values() if hasattr(type(part), "_unread")]
        self._passes = 0
        self._fewest = 0  # in any step that had some
        self.end()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def end(self) -> None:
        """Note that `step()` was called."""
        if self._passes:
            self._fewest = min(self._passes, self._fewest or self._passes)
            self._passes = 0
        self._drawn = [loader._drawn for loader in self._loaders]

    def is_trained(self, *, at_exit: bool) -> bool:
        """Say whether a whole step's work is done. With no optimizer, drawing a batch is that."""
        if self._hooks:
            return self._passes >= max(1, self._fewest)
        return not at_exit and bool(self._holding_a_batch())

    def gives_back_a_batch(self) -> bool:
        """Say whether a batch was drawn and not trained on, so that a resume draws it again."""
        return bool(self._hooks and not self._passes and self._holding_a_batch())

    @contextmanager
    def unread(self) -> Iterator[None]:
        """Meanwhile, give back each batch that nothing has been trained on."""
        with ExitStack() as stack:
            if self.gives_back_a_batch():
                for loader in self._holding_a_batch():
                    stack.enter_context(loader._unread())
            yield

    def _holding_a_batch(self) -> list[Any]:
        pairs = zip(self._loaders, self._drawn, strict=True)
        return [loader for loader, drawn in pairs if loader._drawn == drawn + 1]

    def _count(self, _: object) -> None:
        self._passes += 1
        self._on_backward()

    _count.needs_grad = False  # type: ignore[attr-defined]  # so a table may defer its gradient
