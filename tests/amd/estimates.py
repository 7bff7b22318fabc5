"""What a GEMM's compiled code tells of its speed without a card. `docs/amd-kernels.md` gives the method."""

import re
from collections import defaultdict, deque
from dataclasses import dataclass

from rtp_llm_mori.kernels.runtime.arch import target_of
from tests.amd.device.assembly import parse_instruction
from tests.amd.device.loads import SIZES
from tests.kernels.offline import default_gemms

SIMDS, REGISTERS, MOST_WAVES = 4, 512, 8  # of a CU; of a SIMD's lane; on a SIMD
LDS_BYTES_A_CYCLE = {"gfx942": 128, "gfx950": 256}
MATRIX_FLOPS_A_CYCLE = {"gfx942": 512, "gfx950": 1024}  # of a SIMD, in 16 bits; FP8 doubles it
QUARTER_RATE = re.compile(r"v_(exp|log|rcp|rsq|sqrt|mul_lo_u32|mul_hi_[ui]32$|mad_[ui]64)")


def load_bytes(instruction):
    """For each lane, from memory."""
    match = re.fullmatch(r"(?:buffer|global)_load_(?:lds_)?([a-z0-9]+)(_d16.*)?", instruction.opcode)
    return SIZES[match[1]] if match else 0


def goes_to_lds(instruction):
    return "lds" in instruction.modifiers or "_lds_" in instruction.opcode


def _lds_bytes(instruction):
    if match := re.match(r"ds_(?:read|write)(2?)(?:st64)?_[bui](\d+)", instruction.opcode):
        return max(4, int(match[2]) // 8) * (2 if match[1] else 1)
    return 4 if instruction.opcode.startswith("ds_") else load_bytes(instruction) * goes_to_lds(instruction)


def _products(instruction):
    match = re.match(r"v_mfma\w*_f32_(\d+)x(\d+)x(\d+)_", instruction.opcode)
    return int(match[1]) * int(match[2]) * int(match[3]) if match else 0


def _is_vector(instruction):
    return instruction.opcode.startswith("v_") and not _products(instruction)


def matrix_loops(assembly):
    """The instructions of each loop over steps, from the widest tail down.

    They are at depth 2, inside the loop over tiles. Their blocks may lie anywhere, but the compiler's comments tell.
    """
    loops = defaultdict(list)
    for block in re.split(r"\n(?=\.LBB|; %bb)", assembly.partition(".amdhsa_kernel")[0])[1:]:
        pattern = r"^\.L(\w+)" if "Loop Header: Depth=2" in block else r"(?:Header=|Parent Loop )(\w+) Depth=2"
        if header := re.search(pattern, block):
            lines = (line.partition(";")[0].strip() for line in block.splitlines()[1:])
            loops[header[1]] += [parse_instruction(line) for line in lines if line and not line.startswith(".")]
    multiplying = (loop for loop in loops.values() if any(map(_products, loop)))
    return sorted(multiplying, key=lambda loop: -sum(map(_products, loop)))


def _most_in_flight(loop):
    """For each lane, once the loop is steady."""
    queue, most = deque(), 0
    for instruction in loop * 4:
        if size := load_bytes(instruction):
            queue.append(size)
            most = max(most, sum(queue))
        while len(queue) > instruction.modifiers.get("vmcnt", len(queue)):
            queue.popleft()
    return most


def _unswizzled_operands(ttgir):
    plain = re.findall(r"(#shared\d*) = #ttg.swizzled_shared<\{[^}]*maxPhase = 1,", ttgir)
    operands = re.findall(r"ttg.local_alloc .*x(?:bf16|f16|f8\w+), (#shared\d*),", ttgir)
    return sum(layout in plain for layout in operands)


@dataclass(frozen=True)
class Estimate:
    """Of one program. Cycles are a CU's, for one step of a full tile."""

    registers: int
    spills: int
    lds_bytes: int
    programs: int  # that fit a CU
    waves: float  # on a SIMD, then
    bytes_in_flight: int
    matrix_cycles: float
    vector_cycles: float
    lds_cycles: float
    vector_instructions_a_weight: float
    loops: list  # of each size of tail, the full tile's first
    unswizzled_operands: int  # buffers in LDS whose reads would meet in the same banks

    @classmethod
    def of(cls, kernel, tile):
        assembly, arch = kernel.asm["amdgcn"], kernel.metadata.target.arch
        registers, spills = (int(re.search(rf"\.vgpr{kind}_count: +(\d+)", assembly)[1]) for kind in ("", "_spill"))
        waves = min(MOST_WAVES, REGISTERS // (registers + -registers % 8))
        programs = min(waves * SIMDS // tile.warps, target_of(arch).shared_bytes // max(kernel.metadata.shared, 1))
        loop, *tails = matrix_loops(assembly)
        steps = sum(map(_products, loop)) * tile.warps / (tile.block_m * tile.block_n * tile.block_k)  # if unrolled
        flops = sum(_products(it) * (1 if re.search("fp8|f8f6f4", it.opcode) else 2) for it in loop)
        vector = [16 if QUARTER_RATE.match(it.opcode) else 4 for it in loop if _is_vector(it)]
        on_a_simd = max(1, tile.warps / SIMDS) / steps
        return cls(
            registers,
            spills,
            kernel.metadata.shared,
            programs,
            programs * tile.warps / SIMDS,
            _most_in_flight(loop) * 64 * tile.warps,
            flops / MATRIX_FLOPS_A_CYCLE[arch] * on_a_simd,
            sum(vector) * on_a_simd,
            sum(map(_lds_bytes, loop)) * 64 * tile.warps / LDS_BYTES_A_CYCLE[arch] / steps,
            len(vector) * 64 * tile.warps / (tile.block_n * tile.block_k * steps),
            [loop, *tails],
            _unswizzled_operands(kernel.asm["ttgir"]),
        )


def default_estimates(arch, format, hidden=2048, inner=768):
    """Each matrix's name with each default tile and its estimate. The sizes are Qwen3-30B-A3B's."""
    return [
        (name, tile, Estimate.of(kernel, tile))
        for name, tile, kernel in default_gemms(arch, format, hidden=hidden, inner=inner)
    ]
