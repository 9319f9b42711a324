"""The layout of a loader's state, and the checks that do not depend on its source."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from netwright.data._checks import STATE_VERSION, Count, check_layout, check_same
from netwright.data._cursor import Progress
from netwright.data._loader._dataset_record import Entry
from netwright.data._loader._shard_source import with_marks
from netwright.data._loader._source import OWNER, Setting, Source
from netwright.errors import StateError

_COUNTS = "epoch", "position", "batches", "batch_index", "turn"


class _Layout(TypedDict):
    dataset_size: object
    order: dict[str, object]
    seed: int
    epoch: Count
    position: Count
    batches: Count
    batch_index: int
    turn: Count
    bookmarks: list[dict[str, object] | None]
    dataset: NotRequired[Entry]


def state_of(at: Progress, source: Source, setting: Setting) -> dict[str, object]:
    """Return the entries that every state has."""
    return {
        "version": STATE_VERSION,
        "kind": OWNER,
        "dataset_size": source.size(setting.dataset),
        "order": source.describe(setting),
        "seed": setting.seed,
        **{name: getattr(at, name) for name in _COUNTS},
        "bookmarks": list(at.bookmarks),
    }


def progress_of(state: Mapping[str, Any]) -> Progress:
    """Return where a state stands, unless it is damaged or no loader's."""
    check_layout(state, _Layout, OWNER)
    counts = {name: state[name] for name in _COUNTS}
    return Progress(**counts, bookmarks=tuple(state["bookmarks"]), sources=state.get("sources", {}))


def check_fits(
    state: Mapping[str, Any], source: Source, setting: Setting, exact: bool, amend: bool
) -> None:
    if source.has_one_size and (state["position"] or not amend):
        check_same(state, {"dataset_size": source.size(setting.dataset)}, OWNER)
    if state.get("micro_batches") != setting.micro_batches and not amend:
        raise StateError(
            f"The state was saved with micro_batches={state.get('micro_batches')}, but this "
            f"DataLoader has {setting.micro_batches}, which makes other steps. Build it as it was, "
            "or name the loader in amend=."
        )
    is_replayed = source.third_party is not None and not source.third_party.stateful
    if exact and is_replayed and state["position"] and state["order"].get("own_state"):
        raise StateError(
            "The state holds the stream's own state_dict(), which leaves out the samples in its "
            "shuffle buffer. To go on without them, pass exact=False."
        )
    if exact and state["position"] and "inexact" in state:
        raise StateError(
            f"{state['inexact']} To continue this state all the same, pass exact=False."
        )


def merged(ranks: list[Mapping[str, Any]], exact: bool) -> Mapping[str, Any]:
    """Return the state for another number of ranks: that of the rank which has read least."""
    places = [(state["epoch"], state["position"], state["seed"]) for state in ranks]
    if exact and len(set(places)) > 1:
        raise StateError(
            f"The {len(ranks)} ranks that saved this DataLoader stood at different places, after "
            f"{min(state['batches'] for state in ranks):,} to "
            f"{max(state['batches'] for state in ranks):,} batches, so another number of ranks "
            "would lose or repeat samples. Resume on as many ranks, or pass exact=False to go on "
            "from the rank that had read least."
        )
    first, *others = [it for it, place in zip(ranks, places, strict=True) if place == min(places)]
    bookmarks = first["bookmarks"]
    for state in others:  # each rank knows where its own lanes of `Shards` are in their files
        pairs = zip(bookmarks, state["bookmarks"], strict=False)
        bookmarks = [with_marks(own, other) if "marks" in other else own for own, other in pairs]
    return {**first, "bookmarks": bookmarks}
