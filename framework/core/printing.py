"""How a tensor's elements are printed. NumPy's own options are the host's, and stay as they are."""

from typing import Any

import numpy as np

_options: dict[str, Any] = {}


def set_printoptions(
    precision: int | None = None,
    threshold: int | None = None,
    edgeitems: int | None = None,
    sci_mode: bool | None = None,
    linewidth: int | None = None,
) -> None:
    """Choose how tensors print. An option that is None stays as it is.

    Floats get `precision` digits after the point, and `sci_mode` says whether with an exponent. A
    tensor of more than `threshold` elements shows only `edgeitems` at each end of each axis.
    """
    given = {
        "precision": precision,
        "threshold": threshold,
        "edgeitems": edgeitems,
        "sci_mode": sci_mode,
        "max_line_width": linewidth,
    }
    given = {name: option for name, option in given.items() if option is not None}
    if not all(isinstance(option, int) and option >= 0 for option in given.values()):
        raise TypeError(f"set_printoptions takes whole numbers that are not negative: {given}.")
    _options.update(given)


def format_elements(array: np.ndarray, prefix: str) -> str:
    """Lay out the elements, with later lines indented to follow `prefix`."""
    options = dict(_options)
    sci_mode = options.pop("sci_mode", None)
    if sci_mode is not None:
        pattern = f"{{:.{options.get('precision', 8)}{'e' if sci_mode else 'f'}}}"
        options["formatter"] = {"float_kind": pattern.format, "complex_kind": pattern.format}
    return np.array2string(array, separator=", ", prefix=prefix, **options)
