"""The grouped GEMM: one body for both matrices, every format and every architecture."""

# Triton evaluates annotations, so the tuples that its loops build cannot have any.
# mypy: disable-error-code="assignment, var-annotated"

from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools import ragged_tma
from triton.tools.tensor_descriptor import TensorDescriptor

from rtp_llm_mori.case import Case
from rtp_llm_mori.kernels import epilogue, overlap, product
from rtp_llm_mori.kernels.launch import Launch
from rtp_llm_mori.kernels.layout import Matrix, round_up
from rtp_llm_mori.kernels.numerics import narrow
from rtp_llm_mori.kernels.target import Target
from rtp_llm_mori.kernels.tiles import Tile

GROUP = tl.constexpr(16)  # token tiles of one expert that sweep its weights together, and so share the L2 cache
DIE_RUN = tl.constexpr(8)  # consecutive tiles that go to one die


@dataclass(frozen=True)
class Job:
    """What a launch computes, and what follows from its tile."""

    activation: str | None  # given for the gate/up matrix
    clamped: bool
    decode: str | None  # a `Decode`, for MXFP4 weights
    fnuz: bool
    panel: int
    gathered: bool  # the input is the caller's rows, not one row for each sorted pair
    scale_per_token: bool
    bins: int
    dies: int
    overlap: bool
    even: bool = True  # the input's width is a whole number of steps
    wgmma: bool = False
    x_descriptor: bool = False


@triton.jit
def _locate(index: tl.tensor, counts: tl.tensor, ends: tl.tensor, blocks: tl.tensor, TOKENS: tl.constexpr) -> tl.tuple:
    """A tile's expert, its first sorted pair, the expert's pairs from there on, and its block of outputs."""
    passed = ends <= index
    expert = tl.sum(passed.to(tl.int32))
    start = tl.sum(tl.where(passed, counts, 0))
    index -= tl.max(tl.where(passed, ends, 0))
    rows = tl.sum(tl.where(tl.arange(0, counts.shape[0]) == expert, counts, 0))
    group = index // (GROUP * blocks) * GROUP
    height = tl.minimum(tl.cdiv(rows, TOKENS) - group, GROUP)
    index -= group * blocks
    skipped = (group + index % height) * TOKENS
    return expert, start + skipped, rows - skipped, index // height


@triton.jit
def _tile(
    x: tl.tensor, x_scale: tl.tensor, w: tl.tensor, w_scale: tl.tensor, row_scale: tl.tensor, bias: tl.tensor,
    out: tl.tensor, sources: tl.tensor, sizes: tl.tuple, place: tl.tuple,
    TOKENS: tl.constexpr, JOB: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    n, k, limit, alpha = sizes
    expert, first, rows, block = place
    BAND: tl.constexpr = min(TOKENS, TILE.tokens // TILE.bands)
    BANDS: tl.constexpr = TOKENS // BAND
    ROWS: tl.constexpr = TILE.outputs
    depth, panels, output = tl.arange(0, TILE.depth), tl.cdiv(k, JOB.panel), block * ROWS
    origins = ()
    accs = ()
    for band in tl.static_range(BANDS):
        token = band * BAND + tl.arange(0, BAND)
        origin = tl.load(sources + first + token, token < rows, 0) if JOB.gathered else first + token
        origins += (origin.to(tl.int64),)
        accs += (tl.zeros((BAND, ROWS) if TILE.tokens_left else (ROWS, BAND), tl.float32),)
    overlap.wait(JOB.overlap and not JOB.gathered and not TILE.persistent)

    for step in tl.range(tl.cdiv(k, TILE.depth), num_stages=TILE.stages):
        updated = ()
        for band in tl.static_range(BANDS):
            live = band * BAND + tl.arange(0, BAND) < rows
            if JOB.x_descriptor:  # rows past the expert's are zeros, which cost neither traffic nor power
                values = ragged_tma.load_ragged(x, first, rows, [band * BAND, step * TILE.depth])
            else:
                wanted = live[:, None] if JOB.even else live[:, None] & (depth[None, :] < k - step * TILE.depth)
                values = tl.load(x + (origins[band][:, None] * k + depth[None, :]) + step * TILE.depth, wanted, 0.0)
            at = origins[band] if JOB.scale_per_token else origins[band] * panels + step
            scale = 1.0 if x_scale is None else tl.load(x_scale + at, live, 0)
            if band == 0:
                weights, scales = product.load_weights(w, w_scale, expert, output, step, n, panels, JOB, TILE)
            updated += (product.multiply(accs[band], values, scale, weights, scales, JOB, TILE),)
        accs = updated

    COLUMNS: tl.constexpr = ROWS if JOB.activation is None else ROWS // 2
    width = n if JOB.activation is None else tl.multiple_of(n // 2, 16)
    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    for band in tl.static_range(BANDS):
        acc = accs[band] if TILE.tokens_left else accs[band].T
        result = epilogue.finish(acc, row_scale, bias, expert, output, n, limit, alpha, JOB)
        token = band * BAND + tl.arange(0, BAND)
        pointers = out + first.to(tl.int64) * width + (token[:, None] * width + column)
        tl.store(pointers, narrow(result, out.dtype.element_ty), (token < rows)[:, None] & (column < width))


@triton.jit
def grouped_gemm(
    x: tl.tensor, x_scale: tl.tensor, w: tl.tensor, w_scale: tl.tensor, row_scale: tl.tensor, bias: tl.tensor,
    out: tl.tensor, routes: tl.tensor, n: tl.tensor, k: tl.tensor, limit: tl.tensor, alpha: tl.tensor,
    JOB: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """out[sorted pair] = its input @ w[its expert].T, for `n` repacked weight rows and inputs `k` wide."""
    # Right after the sort there is nothing to do before waiting, and a flattened loop would move loads above a wait.
    overlap.wait(JOB.overlap and (JOB.gathered or TILE.persistent))
    overlap.release(JOB.overlap)
    counts = tl.load(routes + tl.arange(0, JOB.bins), cache_modifier=".cg")
    blocks = tl.cdiv(n, TILE.outputs)
    tiles = tl.cdiv(counts, TILE.tokens) * blocks
    ends = tl.cumsum(tiles)
    program, sources, sizes = tl.program_id(0), routes + JOB.bins, (n, k, limit, alpha)
    if JOB.dies > 1:  # programs are dealt to the dies in turn
        turn = program % (JOB.dies * DIE_RUN)
        program += turn % JOB.dies * DIE_RUN + turn // JOB.dies - turn
    WIDTHS: tl.constexpr = TILE.widths
    # Hoisting the epilogue's addresses out of this loop would spill registers.
    for index in tl.range(
        program, tl.sum(tiles), tl.num_programs(0), flatten=TILE.persistent, disable_licm=not TILE.persistent
    ):
        place = _locate(index, counts, ends, blocks, TILE.tokens)
        # An expert's last tile is only as wide as it has to be.
        if WIDTHS == 1 or place[2] > TILE.tokens // 2:
            _tile(x, x_scale, w, w_scale, row_scale, bias, out, sources, sizes, place, TILE.tokens, JOB, TILE)
        elif WIDTHS == 2 or place[2] > TILE.tokens // 4:
            _tile(x, x_scale, w, w_scale, row_scale, bias, out, sources, sizes, place, TILE.tokens // 2, JOB, TILE)
        else:
            _tile(x, x_scale, w, w_scale, row_scale, bias, out, sources, sizes, place, TILE.tokens // 4, JOB, TILE)
    overlap.wait(JOB.overlap)


class Gemm:
    """Multiplies by one repacked matrix, with any tile."""

    def __init__(self, case: Case, target: Target, job: Job, matrix: Matrix, n: int, k: int) -> None:
        self._target, self._job, self._matrix, self._n, self._k = target, job, matrix, n, k
        self._dtype, self._processors = case.dtype, case.hardware.processors
        self._experts, self._scalars = len(case.placement.local), (n, k, case.activation.limit, case.activation.alpha)
        self._width = n // 2 if job.activation else n
        self._launches: dict[Tile, tuple[Launch, tuple[Any, ...], bool]] = {}

    def __call__(self, tile: Tile, x: Tensor, x_scale: Tensor | None, routes: Tensor, slots: int, pairs: int) -> Tensor:
        """[slots, width] results, of which as many rows are written as there are local pairs."""
        if (found := self._launches.get(tile)) is None:
            found = self._launches[tile] = self._prepare(tile)
        launch, matrix, x_descriptor = found
        out = x.new_empty(slots, self._width, dtype=self._dtype)
        source = ragged_tma.create_ragged_descriptor(x, [tile.tokens // tile.bands, tile.depth]) if x_descriptor else x
        launch((self._programs(tile, pairs), 1, 1), source, x_scale, *matrix, out, routes, *self._scalars)
        return out

    def _programs(self, tile: Tile, pairs: int) -> int:
        """One for each tile that is likely, so that the hardware balances them. They loop if there are more."""
        tiles = (min(pairs, self._experts) + pairs // tile.tokens) * -(-self._n // tile.outputs)
        tiles = min(tiles, self._processors) if tile.persistent else tiles
        return round_up(tiles, self._job.dies * DIE_RUN.value) if self._job.dies > 1 else tiles

    def _prepare(self, tile: Tile) -> tuple[Launch, tuple[Any, ...], bool]:
        job = replace(
            self._job,
            even=self._k % tile.depth == 0,
            wgmma=self._target.hopper and tile.warps >= 4,
            x_descriptor=tile.descriptors and not self._job.gathered and tile.widths <= tile.bands,
        )
        options = dict(self._target.options, num_warps=tile.warps, num_stages=tile.stages)
        if tile.registers:
            options["maxnreg"] = tile.registers
        values, *scales_and_bias = self._matrix
        weights = TensorDescriptor.from_tensor(values, [tile.outputs, tile.depth]) if tile.descriptors else values
        return Launch(grouped_gemm, (job, tile), **options), (weights, *scales_and_bias), job.x_descriptor
