"""Recognises transformers' own mask functions, which arrive as nested closures."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

MaskFunction = Callable[..., Any]

# PyTorch 2.11's compiler fails on a look into a closure that the traced code has made.
COMPILER_READS_CLOSURES = torch.__version__ >= "2.14"

# All the closures that one factory makes share a code object.
_ALL_OF = masking_utils.and_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_BAND = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_CHUNK = masking_utils.chunked_overlay(1, None).__code__
_PACKED = masking_utils.packed_sequence_mask_function(None).__code__
_REMAPPED = (
    masking_utils.remap_positions_for_packed_sequence(None, None).__code__
    if hasattr(masking_utils, "remap_positions_for_packed_sequence")  # absent from 5.17
    else _PACKED
)


@dataclass
class Pattern:
    """Which keys a query sees, padding aside. Every condition must hold."""

    causal: bool = False
    window: int | None = None
    band: int | None = None  # the farthest visible key on either side
    chunk: int | None = None
    chunk_origins: Tensor | None = None  # [batch]: where each row's first chunk starts
    sequence_ids: Tensor | None = None  # [batch, length], of packed sequences


def recognise(function: MaskFunction) -> Pattern | None:
    """None if any part of `function` is unknown, or if Kiln's fields cannot combine the parts."""
    pattern = Pattern()
    if not _narrow(pattern, function):
        return None
    spans = [span for span in (pattern.window, pattern.chunk) if span is not None]
    if spans and (len(spans) > 1 or spans[0] < 1 or not pattern.causal):
        return None
    if pattern.chunk is not None and pattern.sequence_ids is not None:
        return None
    return pattern


def _narrow(pattern: Pattern, function: MaskFunction) -> bool:
    if function is masking_utils.bidirectional_mask_function:
        return True
    if function is masking_utils.causal_mask_function:
        pattern.causal = True
        return True
    if torch.compiler.is_dynamo_compiling() and not COMPILER_READS_CLOSURES:
        return False
    code = getattr(function, "__code__", None)
    if code is _ALL_OF:
        return all([_narrow(pattern, part) for part in _captured(function, "mask_functions")])
    if code is _WINDOW and pattern.window is None:
        pattern.window = _captured(function, "sliding_window")
    elif code is _BAND and pattern.band is None:
        pattern.band = _captured(function, "sliding_window")
    elif code is _CHUNK and pattern.chunk is None:
        pattern.chunk = _captured(function, "chunk_size")
        pattern.chunk_origins = _captured(function, "left_padding")
    elif code is _PACKED:
        if pattern.sequence_ids is not None:
            return False
        pattern.sequence_ids = _captured(function, "packed_sequence_mask")
    elif code is _REMAPPED:
        # Within one packed sequence, positions are as far apart as indices. Only chunks differ.
        return _narrow(pattern, _captured(function, "mask_function"))
    else:
        return False
    return True


def _captured(closure: Any, name: str) -> Any:
    return closure.__closure__[closure.__code__.co_freevars.index(name)].cell_contents
