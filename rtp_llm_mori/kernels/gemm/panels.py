"""Loading a step's weights from the panels that `repack.py` describes."""

import triton
import triton.language as tl
from torch import Tensor


def by_cache_line(packed: Tensor) -> Tensor:
    """For CDNA, plain panels as (sixteen rows, half, row, column).

    A wave loads half a panel of sixteen rows at a time. So it takes whole cache lines, and none is needed again.
    """
    return packed.view(-1, 16, 2, packed.shape[1] // 2).transpose(1, 2).reshape(packed.shape)


@triton.jit
def load(
    start: tl.tensor, offsets: tl.tensor, stride: tl.tensor, left: tl.tensor, PARAMS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """[panels, offsets] elements. A last step may reach past the `left` panels that remain."""
    PANELS: tl.constexpr = TILE.block_k // PARAMS.panel
    return _masked(start, tl.arange(0, PANELS)[:, None], offsets[None, :], stride, left, PARAMS, TILE)


@triton.jit
def side_by_side(
    w: tl.tensor, row: tl.tensor, left: tl.tensor, WIDTH: tl.constexpr, PARAMS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """[block_n, panels * WIDTH] elements, where a panel's row has WIDTH."""
    PANELS: tl.constexpr = TILE.block_k // PARAMS.panel
    column = tl.arange(0, PANELS * WIDTH)[None, :]
    offsets = tl.arange(0, TILE.block_n)[:, None] * WIDTH + column % WIDTH
    return _masked(w + row * WIDTH, column // WIDTH, offsets, PARAMS.n * WIDTH, left, PARAMS, TILE)


@triton.jit
def load_plain(w: tl.tensor, row: tl.tensor, left: tl.tensor, PARAMS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """[block_n, block_k] weights that need no decoding."""
    PANEL: tl.constexpr = PARAMS.panel
    if PARAMS.cdna:
        # The right operand is loaded transposed, or it would get unswizzled LDS. A narrow tile's skips LDS as it is.
        TURNED: tl.constexpr = not TILE.swap_ab and TILE.block_m >= 128
        line = tl.expand_dims(tl.arange(0, TILE.block_n), 0 if TURNED else 1)
        column = tl.expand_dims(tl.arange(0, TILE.block_k), 1 if TURNED else 0)
        HALF: tl.constexpr = PANEL // 2
        offsets = (line // 16 * 32 + line % 16) * HALF + (column // HALF % 2 * 16 * HALF + column % HALF)
        weights = _masked(w + row * PANEL, column // PANEL, offsets, PARAMS.n * PANEL, left, PARAMS, TILE)
        return weights.T if TURNED else weights
    else:
        return side_by_side(w, row, left, PANEL, PARAMS, TILE)


@triton.jit
def _masked(
    start: tl.tensor, panel: tl.tensor, offsets: tl.tensor, stride: tl.tensor, left: tl.tensor,
    PARAMS: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers = start + (panel * stride + offsets)
    # A small tile is for experts that fill only one, so its weights are read once, and should displace nothing.
    CACHE: tl.constexpr = ".cg" if PARAMS.cdna and TILE.block_m <= 64 and TILE.block_n <= 128 else ""
    if PARAMS.panels % (TILE.block_k // PARAMS.panel) == 0:
        return tl.load(pointers, cache_modifier=CACHE)
    else:
        return tl.load(pointers, panel < left, 0, cache_modifier=CACHE)
