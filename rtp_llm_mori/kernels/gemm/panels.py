"""Loading a step's weights from the panels that `repack.py` describes."""

import triton
import triton.language as tl


@triton.jit
def load(
    start: tl.tensor, offsets: tl.tensor, stride: tl.tensor, left: tl.tensor, PARAMS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """[panels, offsets] elements. A last step may reach past the `left` panels that remain."""
    PANELS: tl.constexpr = TILE.block_k // PARAMS.panel
    return _masked(start, tl.arange(0, PANELS)[:, None], offsets[None, :], stride, left, PARAMS.panels % PANELS == 0)


@triton.jit
def side_by_side(
    w: tl.tensor, row: tl.tensor, left: tl.tensor, WIDTH: tl.constexpr, PARAMS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """[block_n, panels * WIDTH] elements, where a panel's row has WIDTH."""
    PANELS: tl.constexpr = TILE.block_k // PARAMS.panel
    column = tl.arange(0, PANELS * WIDTH)[None, :]
    offsets = tl.arange(0, TILE.block_n)[:, None] * WIDTH + column % WIDTH
    return _masked(w + row * WIDTH, column // WIDTH, offsets, PARAMS.n * WIDTH, left, PARAMS.panels % PANELS == 0)


@triton.jit
def _masked(
    start: tl.tensor, panel: tl.tensor, offsets: tl.tensor, stride: tl.tensor, left: tl.tensor, EVEN: tl.constexpr
) -> tl.tensor:
    pointers = start + (panel * stride + offsets)
    return tl.load(pointers) if EVEN else tl.load(pointers, panel < left, 0)
