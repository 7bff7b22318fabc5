"""The grouped GEMM: one body for both matrices, every format and every architecture."""

# Triton evaluates annotations, so the tuples that its loops build cannot have any.
# mypy: disable-error-code="assignment, var-annotated"

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from triton.tools import ragged_tma
from triton.tools.tensor_descriptor import TensorDescriptor

from rtp_llm_mori.kernels import sort, tile_scheduler, unsorted
from rtp_llm_mori.kernels.gemm import epilogue, mainloop
from rtp_llm_mori.kernels.gemm.heuristics import Tile
from rtp_llm_mori.kernels.gemm.repack import PackedMatrix
from rtp_llm_mori.kernels.gemm.weights import load_weights
from rtp_llm_mori.kernels.routes import Routes
from rtp_llm_mori.kernels.runtime import pdl
from rtp_llm_mori.kernels.runtime.arch import Target
from rtp_llm_mori.kernels.runtime.constants import Constants
from rtp_llm_mori.kernels.runtime.interpreter import narrow
from rtp_llm_mori.kernels.runtime.launch import Launch
from rtp_llm_mori.kernels.runtime.launch_plan import Buffer, LaunchPlan
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.utils.intmath import cdiv, round_up

XCD_RUN = tl.constexpr(8)  # consecutive tiles that go to one XCD


@dataclass(frozen=True)
class GemmParams(Constants):
    """What a launch computes, and from `pitch` on what `Gemm.add` finds from its input, card and tile."""

    n: int  # repacked weight rows
    k: int  # the input's width
    panel: int
    activation: str | None  # given for the gate/up matrix
    gated: bool  # its rows are gate and up rows in turn
    limit: float | None
    alpha: float
    gate_cap: float  # situ's
    up_cap: float
    format: str
    decode: str | None  # a `Decode`, for 4-bit weights
    group_size: int  # INT4's
    has_zeros: bool
    fnuz: bool
    scale_per_token: bool
    pitch: int = 0  # of the input's rows
    gathered: bool = False  # the input is the caller's rows, not one row for each sorted pair
    bins: int = 0
    warp_size: int = 0
    num_xcds: int = 1
    pdl: bool = False
    wgmma: bool = False
    cdna: bool = False
    gate_across_lanes: bool = False  # a gate and its up value lie in neighbouring lanes
    x_descriptor: bool = False
    top_k: int = 0  # these two only where there was no sort
    experts: int = 0

    @property
    def panels(self) -> int:
        return cdiv(self.k, self.panel)

    @property
    def width(self) -> int:
        """Of a result."""
        return self.n // 2 if self.gated else self.n


@triton.jit
def _tile(operands: tl.tuple, place: tl.tuple, BLOCK_M: tl.constexpr, PARAMS: tl.constexpr, TILE: tl.constexpr) -> None:
    x, x_scale, w, w_scale, row_scale, bias, out, routes, shortcuts, final, steps, handoff = operands
    expert, pairs, first, rows, block = place
    # A tile of three quarters is a half and a quarter.
    SPLIT_M: tl.constexpr = min(BLOCK_M if BLOCK_M % 3 else BLOCK_M // 3 * 2, TILE.block_m // TILE.m_splits)
    SPLITS: tl.constexpr = (BLOCK_M + SPLIT_M - 1) // SPLIT_M
    BLOCK_N: tl.constexpr = TILE.block_n
    # If it does not know the steps, ptxas may run wgmmas one by one. If it does, AMD's compiler unrolls and spills.
    steps = (PARAMS.k + TILE.block_k - 1) // TILE.block_k if PARAMS.pdl else steps
    if routes is not None:
        _, progress, sources, _, _ = sort.sections(routes, 0, PARAMS.bins)
    output = block * BLOCK_N
    origins, lives, accs = (), (), ()
    for split in tl.static_range(SPLITS):
        token = split * SPLIT_M + tl.arange(0, min(SPLIT_M, BLOCK_M - split * SPLIT_M))
        origin = first + token
        if PARAMS.gathered:
            origin = origin // PARAMS.top_k if routes is None else tl.load(sources + origin, token < rows, 0)
        origins += (origin.to(tl.int64),)
        lives += (token < rows,)
        accs += (tl.zeros((BLOCK_N, token.shape[0]) if TILE.swap_ab else (token.shape[0], BLOCK_N), tl.float32),)
    if PARAMS.pdl and not PARAMS.gathered and not TILE.persistent:
        if PARAMS.activation is None and routes is not None and handoff > 0:  # FP8's inner values are stored twice
            pdl.wait_for(progress + expert, pairs.to(tl.int64) * (PARAMS.k if x_scale is None else 2 * PARAMS.k))
        else:
            pdl.wait(True)

    # A wide tile's step is long enough to hide the load of the next scales, which then skip shared memory.
    AHEAD: tl.constexpr = x_scale is not None and PARAMS.wgmma and not TILE.swap_ab and not TILE.persistent
    ahead = mainloop.load_scales(x_scale, w_scale, origins, lives, expert, output, 0, PARAMS) if AHEAD else ()
    # AMD's matrix units sum FP8 in float32, so a scale that all steps share can wait for the last.
    LATE: tl.constexpr = PARAMS.cdna and x_scale is not None and PARAMS.scale_per_token and w_scale is None
    # A step of few tokens in FP8 is too short to keep enough bytes in flight.
    UNROLL: tl.constexpr = 4 if PARAMS.cdna and x_scale is not None and TILE.block_m == 16 else None
    for step in tl.range(steps, num_stages=None if AHEAD else TILE.stages, loop_unroll_factor=UNROLL):
        if AHEAD:
            scales, later = ahead, tl.minimum(step + 1, steps - 1)
            ahead = mainloop.load_scales(x_scale, w_scale, origins, lives, expert, output, later, PARAMS)
        elif x_scale is not None and not LATE:
            scales = mainloop.load_scales(x_scale, w_scale, origins, lives, expert, output, step, PARAMS)
        updated = ()
        for split in tl.static_range(SPLITS):
            if PARAMS.x_descriptor:  # rows past the expert's are zeros, which cost neither traffic nor power
                values = ragged_tma.load_ragged(x, first, rows, [split * SPLIT_M, step * TILE.block_k])
            else:
                values = mainloop.load_tokens(x, origins[split], lives[split], step, PARAMS, TILE)
            if split == 0:
                weights, exponents = load_weights(w, w_scale, expert, output, step, PARAMS, TILE)
            scale = None if LATE else exponents if x_scale is None else mainloop.scale_of(scales, split, TILE)
            updated += (mainloop.multiply(accs[split], values, weights, scale, PARAMS, TILE),)
        accs = mainloop.settle(updated, PARAMS)

    COLUMNS: tl.constexpr = BLOCK_N // 2 if PARAMS.gated else BLOCK_N
    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    # A small batch's results stay in the L2 cache until the sum lets them go.
    KEPT: tl.constexpr = "evict_last" if PARAMS.activation is None and TILE.block_m <= 64 else ""
    for split in tl.static_range(SPLITS):
        token = split * SPLIT_M + tl.arange(0, lives[split].shape[0])[:, None]
        live = token < rows
        if shortcuts is not None:
            shortcut = tl.load(shortcuts.to(tl.pointer_type(tl.int64)) + first + token, live, -1)
        acc = accs[split].T if TILE.swap_ab else accs[split]
        if LATE:
            acc *= tl.load(x_scale + origins[split], lives[split], 0)[:, None]
        result = narrow(epilogue.finish(acc, row_scale, bias, expert, output, PARAMS), out.dtype.element_ty)
        wanted = live if PARAMS.width % COLUMNS == 0 else live & (column < PARAMS.width)
        if shortcuts is not None:
            row, weight = shortcut.to(tl.int32), (shortcut >> 32).to(tl.int32).to(tl.float32, bitcast=True)
            weighted = narrow(weight * result.to(tl.float32), final.dtype.element_ty)
            tl.store(final + (row.to(tl.int64) * PARAMS.width + column), weighted, wanted & (row >= 0))
            wanted &= row < 0
        pointers = out + first.to(tl.int64) * PARAMS.width + (token * PARAMS.width + column)
        tl.store(pointers, result, wanted, eviction_policy=KEPT)
    if PARAMS.pdl and PARAMS.activation is not None and not TILE.persistent and routes is not None and handoff > 0:
        pdl.report(progress + expert, tl.minimum(rows, BLOCK_M) * tl.minimum(PARAMS.width - block * COLUMNS, COLUMNS))


@triton.jit
def _locate(index: tl.tensor, routes: tl.tensor, batch: tl.tuple, PARAMS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    BLOCKS: tl.constexpr = (PARAMS.n + TILE.block_n - 1) // TILE.block_n
    if routes is None:
        return unsorted.locate(index, batch, BLOCKS, PARAMS)
    else:
        counts = tile_scheduler.load_counts(routes, PARAMS.bins, PARAMS.warp_size)
        return tile_scheduler.locate(index, counts, TILE.block_m, BLOCKS)


@triton.jit(
    do_not_specialize=["ids", "id_words", "count", "rows", "first", "steps", "handoff"],
    do_not_specialize_on_alignment=["x_scale"],
)
def grouped_gemm(
    x: tl.tensor, x_scale: tl.tensor, w: tl.tensor, w_scale: tl.tensor, row_scale: tl.tensor, bias: tl.tensor,
    out: tl.tensor, routes: tl.tensor,
    ids: tl.tensor, id_words: tl.tensor, count: tl.tensor, rows: tl.tensor, first: tl.tensor,
    shortcuts: tl.tensor, final: tl.tensor, steps: tl.tensor, handoff: tl.tensor,
    PARAMS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """out[pair] = its input @ w[its expert].T, but that a pair with a shortcut goes weighted to its row of `final`.

    With `handoff`, kernels wait for each other expert by expert.
    """
    # Right after the sort there is nothing to do before waiting, and a flattened loop would move loads above a wait.
    pdl.wait(PARAMS.pdl and (PARAMS.gathered or TILE.persistent))
    pdl.release(PARAMS.pdl)
    BLOCKS: tl.constexpr = (PARAMS.n + TILE.block_n - 1) // TILE.block_n
    program = tl.program_id(0)
    if PARAMS.num_xcds > 1:  # programs are dealt to the XCDs in turn
        turn = program % (PARAMS.num_xcds * XCD_RUN)
        program += turn % PARAMS.num_xcds * XCD_RUN + turn // PARAMS.num_xcds - turn
    batch = (ids, id_words, count, rows, first)
    tiles, place = _locate(program, routes, batch, PARAMS, TILE)
    counts = tile_scheduler.load_counts(routes, PARAMS.bins, PARAMS.warp_size) if TILE.persistent else ()
    operands = (x, x_scale, w, w_scale, row_scale, bias, out, routes, shortcuts, final, steps, handoff)
    # Hoisting the epilogue's addresses out of this loop would spill registers. Pipelining it, which Triton does
    # if a tile has only one step, would move loads above the wait.
    FLAT: tl.constexpr = TILE.persistent
    for index in tl.range(
        program, tiles, tl.num_programs(0), num_stages=None if FLAT else 1, flatten=FLAT, disable_licm=not FLAT
    ):
        if FLAT:
            place = tile_scheduler.locate(index, counts, TILE.block_m, BLOCKS)[1]
        elif index != program:  # a rare second tile is not worth the registers that would keep the counts
            place = _locate(index, routes, batch, PARAMS, TILE)[1]
        # An expert's last tile is only as wide as it has to be.
        QUARTER: tl.constexpr = TILE.block_m // 4
        if TILE.tail_sizes == 1 or place[3] > (3 if TILE.tail_sizes >= 4 else 2) * QUARTER:
            _tile(operands, place, TILE.block_m, PARAMS, TILE)
        elif TILE.tail_sizes >= 4 and place[3] > 2 * QUARTER:
            _tile(operands, place, 3 * QUARTER, PARAMS, TILE)
        elif TILE.tail_sizes == 2 or place[3] > QUARTER:
            _tile(operands, place, 2 * QUARTER, PARAMS, TILE)
        elif TILE.tail_sizes < 5 or place[3] > QUARTER // 2:
            _tile(operands, place, QUARTER, PARAMS, TILE)
        else:
            _tile(operands, place, QUARTER // 2, PARAMS, TILE)
    pdl.finish(PARAMS.pdl)


class Gemm:
    """Multiplies by one repacked matrix, with any tile."""

    def __init__(self, case: LayerSpec, target: Target, params: GemmParams, matrix: PackedMatrix) -> None:
        self.params, self._target, self._matrix, self._num_sms = params, target, matrix, case.hardware.num_sms
        self._all_rows = matrix.values.new_full((1,), 2**31 - 1, dtype=torch.int32)

    def add(
        self,
        plan: LaunchPlan,
        tile: Tile,
        routes: Routes,
        x: Buffer,
        x_scale: Buffer | None,
        out: Buffer,
        gathered: bool,
        handoff: bool,
        final: Buffer | None = None,
    ) -> None:
        """Write a row of `out` for each local pair, or of `final` for one with a shortcut."""
        target, (values, *scales_and_bias) = self._target, self._matrix
        params = replace(
            self.params,
            pitch=x.pitch,
            gathered=gathered,
            bins=routes.bins,
            warp_size=target.warp_size,
            num_xcds=target.num_xcds,
            pdl=target.hopper,
            wgmma=target.hopper and tile.warps >= 4,
            cdna=target.cdna,
            gate_across_lanes=target.cdna and tile.swap_ab,
            x_descriptor=tile.descriptors and not gathered and tile.tail_sizes <= tile.m_splits,
            top_k=0 if routes.buffer else routes.top_k,
            experts=0 if routes.buffer else routes.experts,
        )
        options = dict(target.options, num_warps=tile.warps, num_stages=tile.stages)
        if tile.registers:
            options |= target.register_cap(tile.registers)
        split = [tile.block_m // tile.m_splits, tile.block_k]
        source = ragged_tma.create_ragged_descriptor(x, split) if params.x_descriptor else x
        weights = TensorDescriptor.from_tensor(values, [tile.block_n, tile.block_k]) if tile.descriptors else values
        launch, grid = Launch(grouped_gemm, (params, tile), **options), (self._programs(tile, routes), 1, 1)
        scalars = (cdiv(params.k, tile.block_k), int(handoff))
        shortcuts = (routes.shortcuts, final) if final and routes.shortcuts else (None, None)
        operands = (source, x_scale, weights, *scales_and_bias, out, routes.buffer)
        plan.add(launch, grid, *operands, *self._batch(plan, routes), *shortcuts, *scalars)

    def _batch(self, plan: LaunchPlan, routes: Routes) -> tuple[object, ...]:
        """What a GEMM routes by where there was no sort. No dtype or None in it may vary, or it would compile again."""
        if routes.buffer:
            return (None,) * 5
        words = routes.ids.dtype.itemsize // 4
        ids = replace(routes.ids, dtype=torch.int32, pitch=words * routes.ids.pitch)
        return ids, words, routes.live_rows or self._all_rows, plan.rows, routes.placement.local.start

    def _programs(self, tile: Tile, routes: Routes) -> int:
        """One for each tile that is likely, so that the hardware balances them. They loop if there are more."""
        tiles, num_xcds = routes.tiles(tile.block_m) * cdiv(self.params.n, tile.block_n), self._target.num_xcds
        tiles = min(tiles, self._num_sms) if tile.persistent else tiles
        return round_up(tiles, num_xcds * XCD_RUN.value) if num_xcds > 1 else tiles
