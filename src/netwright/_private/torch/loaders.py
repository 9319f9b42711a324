"""The iterator and the workers of a DataLoader."""

from contextlib import suppress
from typing import Any

from torch.utils.data import dataloader

NAMES = [
    "torch.utils.data.dataloader:_BaseDataLoaderIter._num_yielded",
    "torch.utils.data.dataloader:_BaseDataLoaderIter._dataset",
    "torch.utils.data.dataloader:_BaseDataLoaderIter._index_sampler",
    "torch.utils.data.dataloader:_BaseDataLoaderIter._num_workers",
    "torch.utils.data._utils.pin_memory:pin_memory",
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._index_queues",
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._shutdown_workers",
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._worker_result_queue",
]

LoaderIterator = dataloader._BaseDataLoaderIter


def batches_given(iterator: LoaderIterator) -> int:
    """Count the batches of a pass over a DataLoader, or return 0 if it has given its last."""
    given: int = getattr(iterator, "_num_yielded", 0)
    order = getattr(iterator, "_index_sampler", None)
    with suppress(TypeError):  # a stream's has no length
        return given % max(1, len(order))  # type: ignore[arg-type]
    return given


def source_of(iterator: LoaderIterator) -> tuple[object, object, int]:
    """Return the dataset, the sampler of batches and the number of workers of a pass."""
    return iterator._dataset, iterator._index_sampler, iterator._num_workers


def pinned(batch: object) -> object:
    """Return a batch with its tensors in pinned memory, as a DataLoader would."""
    from torch.utils.data._utils.pin_memory import pin_memory

    return pin_memory(batch)


def queues_of(batches: Any) -> list[object]:
    """Return the queues to and from the workers of a DataLoader's iterator."""
    return [batches._index_queues, batches._worker_result_queue]


def stop_workers(batches: Any) -> None:
    """Stop the workers of a DataLoader's iterator, and wait for them."""
    batches._shutdown_workers()
