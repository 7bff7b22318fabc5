"""The grouped GEMM: one body for both matrices, every format and every architecture."""

# Triton evaluates annotations, so the tuples that its loops build cannot have any.
# mypy: disable-error-code="assignment, var-annotated"

from dataclasses import dataclass, replace

import triton
import triton.language as tl
from triton.tools import ragged_tma
from triton.tools.tensor_descriptor import TensorDescriptor

from rtp_llm_mori.case import Case
from rtp_llm_mori.kernels import epilogue, overlap, product, sort, walk
from rtp_llm_mori.kernels.launch import Launch
from rtp_llm_mori.kernels.layout import Matrix, round_up
from rtp_llm_mori.kernels.numerics import narrow
from rtp_llm_mori.kernels.script import Buffer, Script
from rtp_llm_mori.kernels.target import Target
from rtp_llm_mori.kernels.tiles import Tile

DIE_RUN = tl.constexpr(8)  # consecutive tiles that go to one die


@dataclass(frozen=True)
class Job:
    """What a launch computes, and from `pitch` on what `Gemm.add` finds from its input, card and tile."""

    n: int  # repacked weight rows
    k: int  # the input's width
    panel: int
    activation: str | None  # given for the gate/up matrix
    limit: float | None
    alpha: float
    decode: str | None  # a `Decode`, for MXFP4 weights
    fnuz: bool
    scale_per_token: bool
    pitch: int = 0  # of the input's rows
    gathered: bool = False  # the input is the caller's rows, not one row for each sorted pair
    bins: int = 0
    lanes: int = 0
    dies: int = 1
    overlap: bool = False
    wgmma: bool = False
    x_descriptor: bool = False

    @property
    def panels(self) -> int:
        return -(-self.k // self.panel)

    @property
    def width(self) -> int:
        """Of a result."""
        return self.n // 2 if self.activation else self.n


@triton.jit
def _tile(operands: tl.tuple, place: tl.tuple, TOKENS: tl.constexpr, JOB: tl.constexpr, TILE: tl.constexpr) -> None:
    x, x_scale, w, w_scale, row_scale, bias, out, routes, steps, handoff = operands
    expert, pairs, first, rows, block = place
    BAND: tl.constexpr = min(TOKENS, TILE.tokens // TILE.bands)
    BANDS: tl.constexpr = TOKENS // BAND
    ROWS: tl.constexpr = TILE.outputs
    # If it does not know the steps, ptxas may run wgmmas one by one. If it does, AMD's compiler unrolls and spills.
    steps = (JOB.k + TILE.depth - 1) // TILE.depth if JOB.overlap else steps
    _, progress, sources, _, _ = sort.sections(routes, 0, JOB.bins)
    output = block * ROWS
    origins, lives, accs = (), (), ()
    for band in tl.static_range(BANDS):
        token = band * BAND + tl.arange(0, BAND)
        origin = tl.load(sources + first + token, token < rows, 0) if JOB.gathered else first + token
        origins += (origin.to(tl.int64),)
        lives += (token < rows,)
        accs += (tl.zeros((BAND, ROWS) if TILE.tokens_left else (ROWS, BAND), tl.float32),)
    if JOB.overlap and not JOB.gathered and not TILE.persistent:
        if JOB.activation is None and handoff > 0:  # FP8's inner values are stored twice
            overlap.wait_for(progress + expert, pairs.to(tl.int64) * (JOB.k if x_scale is None else 2 * JOB.k))
        else:
            overlap.wait(True)

    # A wide tile's step is long enough to hide the load of the next scales, which then skip shared memory.
    AHEAD: tl.constexpr = x_scale is not None and JOB.wgmma and TILE.tokens_left and not TILE.persistent
    ahead = product.load_scales(x_scale, w_scale, origins, lives, expert, output, 0, JOB) if AHEAD else ()
    for step in tl.range(steps, num_stages=None if AHEAD else TILE.stages):
        if AHEAD:
            scales, later = ahead, tl.minimum(step + 1, steps - 1)
            ahead = product.load_scales(x_scale, w_scale, origins, lives, expert, output, later, JOB)
        elif x_scale is not None:
            scales = product.load_scales(x_scale, w_scale, origins, lives, expert, output, step, JOB)
        updated = ()
        for band in tl.static_range(BANDS):
            if JOB.x_descriptor:  # rows past the expert's are zeros, which cost neither traffic nor power
                values = ragged_tma.load_ragged(x, first, rows, [band * BAND, step * TILE.depth])
            else:
                values = product.load_tokens(x, origins[band], lives[band], step, JOB, TILE)
            if band == 0:
                weights, exponents = product.load_weights(w, w_scale, expert, output, step, JOB, TILE)
            scale = exponents if x_scale is None else product.scale_of(scales, band, TILE)
            updated += (product.multiply(accs[band], values, weights, scale, JOB, TILE),)
        accs = updated

    COLUMNS: tl.constexpr = ROWS if JOB.activation is None else ROWS // 2
    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    # A small batch's results stay in the L2 cache until the sum lets them go.
    KEPT: tl.constexpr = "evict_last" if JOB.activation is None and TILE.tokens <= 64 else ""
    for band in tl.static_range(BANDS):
        acc = accs[band] if TILE.tokens_left else accs[band].T
        result = narrow(epilogue.finish(acc, row_scale, bias, expert, output, JOB), out.dtype.element_ty)
        token = band * BAND + tl.arange(0, BAND)[:, None]
        wanted = token < rows if JOB.width % COLUMNS == 0 else (token < rows) & (column < JOB.width)
        pointers = out + first.to(tl.int64) * JOB.width + (token * JOB.width + column)
        tl.store(pointers, result, wanted, eviction_policy=KEPT)
    if JOB.overlap and JOB.activation is not None and not TILE.persistent and handoff > 0:
        overlap.report(progress + expert, tl.minimum(rows, TOKENS) * tl.minimum(JOB.width - block * COLUMNS, COLUMNS))


@triton.jit(do_not_specialize=["steps", "handoff"], do_not_specialize_on_alignment=["x_scale"])
def grouped_gemm(
    x: tl.tensor, x_scale: tl.tensor, w: tl.tensor, w_scale: tl.tensor, row_scale: tl.tensor, bias: tl.tensor,
    out: tl.tensor, routes: tl.tensor, steps: tl.tensor, handoff: tl.tensor, JOB: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """out[sorted pair] = its input @ w[its expert].T. With `handoff`, kernels wait for each other expert by expert."""
    # Right after the sort there is nothing to do before waiting, and a flattened loop would move loads above a wait.
    overlap.wait(JOB.overlap and (JOB.gathered or TILE.persistent))
    overlap.release(JOB.overlap)
    BLOCKS: tl.constexpr = (JOB.n + TILE.outputs - 1) // TILE.outputs
    program = tl.program_id(0)
    if JOB.dies > 1:  # programs are dealt to the dies in turn
        turn = program % (JOB.dies * DIE_RUN)
        program += turn % JOB.dies * DIE_RUN + turn // JOB.dies - turn
    counts = walk.load_counts(routes, JOB.bins, JOB.lanes)
    tiles, place = walk.locate(program, counts, TILE.tokens, BLOCKS)
    operands = (x, x_scale, w, w_scale, row_scale, bias, out, routes, steps, handoff)
    # Hoisting the epilogue's addresses out of this loop would spill registers. Pipelining it, which Triton does
    # if a tile has only one step, would move loads above the wait.
    FLAT: tl.constexpr = TILE.persistent
    for index in tl.range(
        program, tiles, tl.num_programs(0), num_stages=None if FLAT else 1, flatten=FLAT, disable_licm=not FLAT
    ):
        if FLAT:
            place = walk.locate(index, counts, TILE.tokens, BLOCKS)[1]
        elif index != program:  # a rare second tile is not worth the registers that would keep the counts
            place = walk.locate(index, walk.load_counts(routes, JOB.bins, JOB.lanes), TILE.tokens, BLOCKS)[1]
        # An expert's last tile is only as wide as it has to be.
        if TILE.widths == 1 or place[3] > TILE.tokens // 2:
            _tile(operands, place, TILE.tokens, JOB, TILE)
        elif TILE.widths == 2 or place[3] > TILE.tokens // 4:
            _tile(operands, place, TILE.tokens // 2, JOB, TILE)
        else:
            _tile(operands, place, TILE.tokens // 4, JOB, TILE)
    overlap.finish(JOB.overlap)


class Gemm:
    """Multiplies by one repacked matrix, with any tile."""

    def __init__(self, case: Case, target: Target, job: Job, matrix: Matrix) -> None:
        self.job, self._target, self._matrix, self._processors = job, target, matrix, case.hardware.processors

    def add(
        self,
        script: Script,
        tile: Tile,
        routes: sort.Routes,
        x: Buffer,
        x_scale: Buffer | None,
        out: Buffer,
        gathered: bool,
        handoff: bool,
    ) -> None:
        """Write as many rows of `out` as there are local pairs."""
        target, (values, *scales_and_bias) = self._target, self._matrix
        job = replace(
            self.job,
            pitch=x.pitch,
            gathered=gathered,
            bins=routes.bins,
            lanes=target.lanes,
            dies=target.dies,
            overlap=target.hopper,
            wgmma=target.hopper and tile.warps >= 4,
            x_descriptor=tile.descriptors and not gathered and tile.widths <= tile.bands,
        )
        options = dict(target.options, num_warps=tile.warps, num_stages=tile.stages)
        if tile.registers:
            options["maxnreg"] = tile.registers
        band = [tile.tokens // tile.bands, tile.depth]
        source = ragged_tma.create_ragged_descriptor(x, band) if job.x_descriptor else x
        weights = TensorDescriptor.from_tensor(values, [tile.outputs, tile.depth]) if tile.descriptors else values
        launch, grid = Launch(grouped_gemm, (job, tile), **options), (self._programs(tile, routes), 1, 1)
        scalars = (-(-job.k // tile.depth), int(handoff))
        script.add(launch, grid, source, x_scale, weights, *scales_and_bias, out, routes.buffer, *scalars)

    def _programs(self, tile: Tile, routes: sort.Routes) -> int:
        """One for each tile that is likely, so that the hardware balances them. They loop if there are more."""
        tiles, dies = routes.tiles(tile.tokens) * -(-self.job.n // tile.outputs), self._target.dies
        tiles = min(tiles, self._processors) if tile.persistent else tiles
        return round_up(tiles, dies * DIE_RUN.value) if dies > 1 else tiles
