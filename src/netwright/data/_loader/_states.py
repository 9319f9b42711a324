"""The layout of a loader's state, and the checks that do not depend on its source."""

from collections.abc import Mapping
from typing import Any

from netwright.data._checks import STATE_VERSION, check_layout, check_same
from netwright.data._cursor import Progress
from netwright.data._loader._dataset_record import check_entry
from netwright.data._loader._source import OWNER, Setting, Source
from netwright.errors import StateError

_COUNTS = "epoch", "position", "batches", "batch_index", "turn"
_ENTRIES = dict.fromkeys(["seed", *_COUNTS], 0) | dict.fromkeys(
    ["dataset_size", "order", "bookmarks"]
)


def state_of(at: Progress, source: Source, dataset: object, setting: Setting) -> dict[str, object]:
    state = {
        "version": STATE_VERSION,
        "kind": OWNER,
        "dataset_size": source.size(dataset),
        "order": source.describe(setting),
        "seed": setting.seed,
        **{name: getattr(at, name) for name in _COUNTS},
        "bookmarks": list(at.bookmarks),
    }
    optional = {"micro_batches": setting.micro_batches, "sources": at.sources}
    return state | {name: value for name, value in optional.items() if value}


def progress_of(state: Mapping[str, Any]) -> Progress:
    """Return where a state stands, unless it is damaged or no loader's."""
    check_layout(state, {"version": STATE_VERSION, "kind": OWNER} | _ENTRIES, OWNER)
    if not (isinstance(state["order"], Mapping) and isinstance(state["bookmarks"], list)):
        raise StateError("The DataLoader's state is damaged. Load an earlier one.")
    check_entry(state.get("dataset"))
    counts = {name: state[name] for name in _COUNTS}
    return Progress(**counts, bookmarks=tuple(state["bookmarks"]), sources=state.get("sources"))


def check_fits(
    state: Mapping[str, Any],
    source: Source,
    dataset: object,
    setting: Setting,
    exact: bool,
    amend: bool,
) -> None:
    if source.has_one_size and (state["position"] or not amend):
        check_same(state, {"dataset_size": source.size(dataset)}, OWNER)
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


def least_advanced(ranks: list[Mapping[str, Any]], exact: bool) -> list[Mapping[str, Any]]:
    """Return the states of the ranks that have read least, which must be all if `exact`."""
    places = [(state["epoch"], state["position"], state["seed"]) for state in ranks]
    if exact and len(set(places)) > 1:
        raise StateError(
            f"The {len(ranks)} ranks that saved this DataLoader stood at different places, after "
            f"{min(state['batches'] for state in ranks):,} to "
            f"{max(state['batches'] for state in ranks):,} batches, so another number of ranks "
            "would lose or repeat samples. Resume on as many ranks, or pass exact=False to go on "
            "from the rank that had read least."
        )
    return [state for state, place in zip(ranks, places, strict=True) if place == min(places)]
