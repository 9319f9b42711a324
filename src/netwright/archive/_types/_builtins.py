"""Fill the registry with the built-in types. Those of torch and ml_dtypes wait until needed."""

import sys
from collections.abc import Callable

from netwright._extras import needs_extra
from netwright.archive._types import _numpy, _pieces, _python  # noqa: F401
from netwright.archive._types._dtypes import ml_dtypes
from netwright.archive._types._registry import BY_CLASS, Codec, Unsavable, qualified


def add_torch_types() -> None:
    with needs_extra("Loading torch tensors without framework='numpy'"):
        import netwright.archive._types._torch  # noqa: F401


def add_imported_types() -> None:
    """Register the types of the optional packages that the program has imported."""
    if "torch" in sys.modules:
        add_torch_types()
    if "ml_dtypes" in sys.modules:
        _numpy.add_dtypes([*ml_dtypes().values()])


def for_class(cls: type) -> Codec | Callable[[object], object]:
    """Return how instances of exactly `cls` are stored. A subclass would lose its type."""
    if cls not in BY_CLASS:
        add_imported_types()
    cls = vars(cls).get("_netwright_saved_as", cls)  # a class that ours stand in for, for a while
    if cls in BY_CLASS:
        return BY_CLASS[cls]
    if hasattr(cls, "state_dict"):
        remedy = "Save its state_dict() instead."
    elif cls.__name__.endswith(("function", "method")):
        remedy = "Archives hold no code; save its name instead."
    else:
        remedy = "Register it with netwright.register_class or netwright.register_leaf."
    raise Unsavable(f"its type, {qualified(cls)}, is not registered. {remedy}")
