"""Turn rows of pieces into tensors."""

import numpy as np
import torch

from netwright.data._streams._documents import TOKEN
from netwright.data._streams._packer import Row

IGNORED = -100


def tensors(rows: list[Row], length: int, pad_id: int) -> dict[str, torch.Tensor]:
    """Return `[rows, length]` for each key. A row's padding has the positions of one document."""
    pieces = []
    gaps = {}
    for number, row in enumerate(rows):
        pieces += row
        if gap := length - sum(map(len, row)) // TOKEN:
            pieces.append(np.int64(pad_id).tobytes() * gap)
            gaps[number] = gap
    ids = np.frombuffer(bytearray().join(pieces), np.int64)
    sizes = np.array([len(piece) // TOKEN for piece in pieces], np.int64)
    starts = sizes.cumsum() - sizes
    positions = np.arange(len(ids), dtype=np.int64)
    positions -= starts.repeat(sizes)
    labels = ids.copy()
    labels[starts] = IGNORED
    for number, gap in gaps.items():
        labels[(number + 1) * length - gap : (number + 1) * length] = IGNORED
    arrays = {"input_ids": ids, "position_ids": positions, "labels": labels}
    return {key: torch.from_numpy(array.reshape(-1, length)) for key, array in arrays.items()}


def unbatched(batch: dict[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def spread(rows: list[Row], count: int, split: bool) -> list[Row]:
    """Make an epoch's last rows into `count`, if they can be: a batch of padding has a NaN mean."""
    rows = list(rows)
    while len(rows) < count:
        fullest = max(rows, key=len)
        longest = max(rows, key=lambda row: len(row[0]))
        half = len(longest[0]) // (2 * TOKEN) * TOKEN
        if len(fullest) > 1:
            rows.append([fullest.pop()])
        elif split and half > TOKEN:
            rows.append([longest[0][half:]])
            longest[0] = longest[0][:half]
        else:
            break
    return rows
