"""Rows of tokens, packed from the documents of one source or several."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from netwright.data._checks import whole_number
from netwright.data._samplers._weighted import valid_weights
from netwright.data._streams._corpus import Corpus, IndexedCorpus
from netwright.data._streams._documents import Request, Round, Tokeniser, joined
from netwright.data._streams._listing import MOST_NAMES
from netwright.data._streams._packer import Feed, Pace, Packer, Supply, fresh
from netwright.data._streams._rows import tensors, unbatched
from netwright.data._streams._shards import Shards, as_shards
from netwright.errors import ArgumentError

UNNAMED = "source"


class Packed(IterableDataset[dict[str, torch.Tensor]]):
    """Documents, tokenised and packed into rows, that `nw.DataLoader` resumes at any batch.

    A row is a dict of int64 `[length]`: `input_ids`; `position_ids`, which restart at each
    document and each row; and `labels`, which are the ids, with -100 on padding and where the
    position is 0. The loader shuffles the documents, and gives the same sequence of rows on any
    ranks and workers, at any batch size. Iterated in any other way, they come in order.

    Args:
        sources: `Shards` or a dataset with an index, or a dict of them by name.
        tokenize: Gives a sample's ids, with its end token. No ids drops the sample.
        length: Tokens in a row.
        weights: Each source's share of the tokens, by name. The rows are then endless, and a
            source is shuffled anew when it runs out. Without them, an epoch is every token once.
        split: Whether a document may go on in a later row. If not, a longer one is refused.
        pad_id: Fills a row that is not full.

    >>> (row,) = nw.data.Packed(["ab", "cde"], str.encode, length=6)
    >>> row["position_ids"], row["labels"]
    (tensor([0, 1, 0, 1, 2, 0]), tensor([-100,   98, -100,  100,  101, -100]))
    """

    def __init__(
        self,
        sources: Any,
        tokenize: Callable[[Any], object],
        *,
        length: int,
        weights: Mapping[str, float] | None = None,
        split: bool = True,
        pad_id: int = 0,
    ) -> None:
        named = sources if isinstance(sources, Mapping) else {UNNAMED: sources}
        if not named or not all(isinstance(name, str) for name in named):
            raise ArgumentError(f"sources has the keys {[*named]!r:.80}. Give each source a name.")
        if not callable(tokenize):
            raise ArgumentError(
                f"tokenize is a {type(tokenize).__name__}. Give a function that returns ids."
            )
        self._first = next(iter(named))
        self._sources = {name: _checked(name, named[name]) for name in sorted(named)}
        self._tokenize = tokenize
        self._length = whole_number("length", length, 1)
        self._split = bool(split)
        self._pad_id = whole_number("pad_id", pad_id)
        self._weights: dict[str, float] | None = None
        if weights is not None:
            if not isinstance(weights, Mapping) or weights.keys() != named.keys():
                raise ArgumentError(
                    f"weights is {weights!r:.80}. Give a dict with the keys {[*named]}."
                )
            shares = valid_weights([weights[name] for name in self._sources], "source")
            self._weights = dict(zip(self._sources, shares.tolist(), strict=True))

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        corpora = self._corpora(shuffle=False)
        tokeniser = self._tokeniser(corpora)

        def supply(request: Request) -> Round:
            corpus = corpora[request.source]
            windows = corpus.windows(request.place)
            parts = [tokeniser.run(request, window) for window in windows]
            return joined(corpus, request.place, windows, parts)

        packer = self._packer(corpora, self._states({}, 0), supply)
        rows = itertools.chain.from_iterable(iter(lambda: packer.rows(1), []))
        if worker := get_worker_info():
            rows = itertools.islice(rows, worker.id, None, worker.num_workers)  # type: ignore[assignment]
        for row in rows:
            yield from unbatched(tensors([row], self._length, self._pad_id))

    def __repr__(self) -> str:
        return f"Packed({[*self._sources]}, length={self._length}, weights={self._weights})"

    def _corpora(self, shuffle: bool) -> dict[str, Corpus]:
        corpora = {}
        for name, source in self._sources.items():
            kind = Corpus if isinstance(source, Shards) else IndexedCorpus
            shards = source if kind is Corpus else Shards([source], iter, sizes=[len(source)])
            corpora[name] = kind(shards, name, shuffle, MOST_NAMES // len(self._sources))
        return corpora

    def _tokeniser(self, corpora: Mapping[str, Corpus]) -> Tokeniser:
        return Tokeniser(corpora, self._tokenize, None if self._split else self._length)

    def _states(self, saved: Mapping[str, Any], lap: int) -> dict[str, Any]:
        """Return each source's state, which for a new one is the start of a lap."""
        unread = fresh(lap) | {"tokens": 0, "passes": 0}
        return {name: saved.get(name, unread) for name in self._sources}

    def _packer(
        self, corpora: Mapping[str, Corpus], states: Mapping[str, Any], supply: Supply
    ) -> Packer:
        if self._weights is None:
            paces = {name: Pace(*corpus.pace(), False) for name, corpus in corpora.items()}
        else:
            paces = {name: Pace(1 / w, 0, True) for name, w in self._weights.items() if w}
        feeds = [Feed(name, states[name], pace, supply) for name, pace in paces.items()]
        return Packer(feeds, self._length, self._split)


def _checked(name: str, source: Any) -> Any:
    if (shards := as_shards(source)) is not None:
        return shards
    has_index = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if not has_index or isinstance(source, str | IterableDataset):
        raise ArgumentError(
            f"Source {name!r} is a {type(source).__name__}. Give a dataset with an index, or "
            "for files nw.data.Shards('data/*.jsonl')."
        )
    return source
