"""A model's string properties."""

from collections.abc import Iterator, MutableMapping

import onnx_ir as ir

from netwright.errors import GraphError
from netwright.graph._dialect import dialect_of


class Metadata(MutableMapping[str, str]):
    """A live view of a model's properties, which takes only what a file can hold."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model

    def __getitem__(self, key: str) -> str:
        return self._model.metadata_props[key]

    def __setitem__(self, key: str, text: str) -> None:
        check(self._model, key, text)
        self._model.metadata_props[key] = text

    def __delitem__(self, key: str) -> None:
        del self._model.metadata_props[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._model.metadata_props)

    def __len__(self) -> int:
        return len(self._model.metadata_props)

    def __repr__(self) -> str:
        return repr(self._model.metadata_props)


def check(model: ir.Model, key: object, text: object) -> None:
    where = f"cannot set metadata {key!r}"
    if not dialect_of(model).is_onnx:
        raise GraphError(
            f"{where}: Caffe2's files have none. Convert with nw.caffe2.to_onnx first."
        )
    for role, item in ("key", key), ("value", text):
        if not isinstance(item, str):
            raise GraphError(
                f"{where}: its {role} is {type(item).__name__}, and ONNX stores only strings. "
                "Convert it with str() or json.dumps()."
            )
        if item.encode(errors="replace").decode() != item:
            raise GraphError(f"{where}: its {role} cannot be written as UTF-8. Decode it properly.")
