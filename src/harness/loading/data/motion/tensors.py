"""The shapes of motion data, and loading its .npy and .pt files without running pickled code."""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.loading.media.source import MediaError, read_bytes, require_file
from harness.storage.location import Location

FEATURES = 276  # the only width whose reference is a part of the columns
REFERENCE_COLUMNS = np.r_[0:126, 258:270]
EMBEDDING_WIDTH = 4096
MAX_EMBEDDING_TOKENS = 226


def load_matrix(path: Location, width: int | None) -> NDArray[Any]:
    """Return the file's array as [rows, width], or raise a MediaError. None takes any width.

    A local .npy file is memory-mapped, so that a header that claims a huge shape costs no memory.
    """
    require_file(path)
    file = path if isinstance(path, Path) else io.BytesIO(read_bytes(path))
    try:
        if path.suffix.lower() in (".pt", ".pth"):
            array = _load_torch(file)
        else:
            array = np.load(file, "r" if isinstance(file, Path) else None)
    except pickle.UnpicklingError:
        raise MediaError("is damaged, or holds pickled objects, which are never loaded") from None
    except (OSError, ValueError, EOFError, RuntimeError, KeyError, IndexError):
        raise MediaError("is damaged, or is not a plain .npy or .pt tensor") from None
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiu":
        raise MediaError("holds no tensor of numbers")
    width = width or max(array.shape[-1:] or (1,)) or 1
    if array.shape[-1:] != (width,) or array.size != np.prod(array.shape[-2:]):
        raise MediaError(f"has the shape {list(array.shape)}, where [n, {width}] is needed")
    return array.reshape(-1, width)


def finite_float32(matrix: NDArray[Any]) -> NDArray[np.float32]:
    """Return a float32 copy of the matrix, or raise a MediaError if a value is not finite."""
    with np.errstate(over="ignore"):
        values = np.array(matrix, np.float32)
    is_finite = np.isfinite(values)
    if not is_finite.all():
        row, column = np.unravel_index(is_finite.argmin(), values.shape)
        raise MediaError(
            f"holds NaN, infinity or a number too large for float32, first at [{row}, {column}]"
        )
    return values


def _load_torch(file: Path | io.BytesIO) -> Any:
    """Return the file's tensor as an array: the only one, or a dict's "motion". Else None."""
    import torch

    loaded = torch.load(file, map_location="cpu", weights_only=True)
    if isinstance(loaded, dict):
        loaded = next(iter(loaded.values())) if len(loaded) == 1 else loaded.get("motion")
    return loaded.detach().float().numpy() if isinstance(loaded, torch.Tensor) else None
