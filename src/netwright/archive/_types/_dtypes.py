"""Element types: their safetensors codes, and NumPy dtypes as JSON."""

import functools
import re
import reprlib

import numpy as np

from netwright.archive._types._registry import Unsavable

Dtype = np.dtype[np.generic]

# The names are those of torch, and of NumPy or ml_dtypes.
NAME_OF_CODE = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
CODE_OF_NAME = {name: code for code, name in NAME_OF_CODE.items()}

BITS_OF_CODE = {
    code: int(re.findall(r"\d+", f"{code} 8")[0])
    for code in (*NAME_OF_CODE, "F4", "F6_E2M3", "F6_E3M2")
}
_SPEC = re.compile(r"[<>|=]?\w{1,40}(\[\w{1,20}\])?", re.ASCII)
# Torch's types that NumPy lacks are shown as their bits.
_TORCH_ONLY = {"complex32": "uint32", "bcomplex32": "uint32", "bits16": "uint16"} | dict.fromkeys(
    ["float4_e2m1fn_x2", "bits1x8", "bits2x4", "bits4x2", "bits8"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in range(1, 8)],
    "uint8",
)

TORCH_NAMES = frozenset({*CODE_OF_NAME, *_TORCH_ONLY, "complex128"})


@functools.cache
def ml_dtypes() -> dict[str, Dtype]:
    """Return that package's dtypes by name. Importing it takes a second, so it waits till now."""
    import ml_dtypes as package

    members = vars(package).items()
    return {n: np.dtype(c) for n, c in members if isinstance(c, type) and issubclass(c, np.generic)}


def to_spec(dtype: Dtype) -> object:
    """Describe a dtype in JSON's terms."""
    if dtype.fields is not None and dtype.names is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        return {
            "names": list(dtype.names),
            "formats": [to_spec(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": [field[2] if len(field) == 3 else None for field in fields],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    if dtype.subdtype is not None:
        return [to_spec(dtype.subdtype[0]), list(dtype.subdtype[1])]
    if dtype.type.__module__ == "ml_dtypes" or (dtype.isnative and dtype.name in CODE_OF_NAME):
        return dtype.name
    spec = "T" if dtype.kind == "T" else dtype.str
    if np.dtype(spec) != dtype:
        raise Unsavable(f"NumPy cannot name its dtype, {dtype}. Convert it to a standard one.")
    return spec


def from_spec(spec: object) -> Dtype:
    """Undo `to_spec`. The name of a torch dtype gives its counterpart."""
    dtype: Dtype
    if isinstance(spec, dict):
        dtype = np.dtype(spec | {"formats": [from_spec(item) for item in spec["formats"]]})  # type: ignore[call-overload]
    elif isinstance(spec, list):
        dtype = np.dtype((from_spec(spec[0]), tuple(spec[1])))
    elif isinstance(spec, str) and _SPEC.fullmatch(spec):
        is_ml = spec.isidentifier() and not hasattr(np, spec) and spec in ml_dtypes()
        dtype = ml_dtypes()[spec] if is_ml else np.dtype(_TORCH_ONLY.get(spec, spec))
    else:
        raise ValueError(f"{reprlib.repr(spec)} is no dtype")
    return dtype


def raw_dtype(spec: object) -> Dtype:
    """Return a dtype to lay over a file's bytes, which must never be taken for pointers."""
    dtype = from_spec(spec)
    if dtype.hasobject or dtype.kind == "T" or dtype.subdtype is not None:
        raise ValueError(f"bytes cannot be viewed as {dtype}")
    return dtype
