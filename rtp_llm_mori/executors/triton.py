"""The Triton executor: the tuned path, for AMD and NVIDIA GPUs."""

import os
from collections.abc import Iterable
from importlib.util import find_spec
from itertools import product
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.formats import BF16, FP8_BLOCK, FP8_CHANNEL, FP16, FP32, INT4_FORMATS, MXFP4, NVFP4, Quantization
from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE, Fp8
from rtp_llm_mori.kernels.gemm import heuristics
from rtp_llm_mori.kernels.gemm.repack import TALLEST_TILE, Sizes, result_dtype
from rtp_llm_mori.kernels.runtime.arch import target_of
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.plan import bucket
from rtp_llm_mori.spec.rows import ID_DTYPES, Rows
from rtp_llm_mori.utils.versions import kernel_libraries
from rtp_llm_mori.weights import ExpertWeights

OLDEST_TRITON = "3.6"  # the GEMM does not compile on 3.5


def _sizes(case: LayerSpec) -> Sizes:
    decode = target_of(case.hardware.arch).decode
    return Sizes.of(case.format, decode, case.config.hidden_size, case.config.intermediate_size)


def _buckets(most: int) -> list[int]:
    found = [1]
    while found[-1] < most:
        found.append(min(bucket(found[-1] + 1), most))
    return found


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


class TritonExperts(Executor):
    name = "triton"
    writes_float32 = True
    formats = (BF16, FP16, FP32, MXFP4, FP8_BLOCK, FP8_CHANNEL, NVFP4, *INT4_FORMATS.values())
    activations = ("silu", "gelu", "gelu_tanh", "relu", "gpt_oss", "silu_then_clamp", "situ", "relu2")

    @classmethod
    def declines(cls, case: LayerSpec) -> str | None:
        arch = case.hardware.arch
        if case.hardware.device.type != "cuda" and not _interpreted():
            return "It needs a GPU."
        if find_spec("triton") is None:
            return "Triton is not installed; it comes with a GPU build of torch."
        if (found := kernel_libraries()["triton"]) and Version(found).release < Version(OLDEST_TRITON).release:
            return f"It needs Triton {OLDEST_TRITON} or later, not {found}; one comes with torch 2.10 or later."
        if arch.startswith("sm_") and int(arch[3:]) < 80:
            return f"It needs sm_80 or later, not {arch}."
        if case.dtype not in (torch.bfloat16, torch.float16):
            return f"It takes bfloat16 or float16 activations, not {case.dtype}."
        if case.format in (MXFP4, NVFP4) and case.dtype != torch.bfloat16:
            return f"Its {case.format} kernels need bfloat16 activations: the scales exceed float16's range."
        if cls.input_quantization(case) and not target_of(arch).fp8:
            return f"{arch} has no FP8 matrix instructions that it can use."
        if case.max_rows * case.config.moe_k > 2**28 - 2**12:
            return "It sorts at most 65535 runs of 4096 slots in a round; lower max_tokens_per_rank."
        return None

    @classmethod
    def input_quantization(cls, case: LayerSpec) -> Quantization | None:
        return case.activation_quantization if isinstance(case.format, Fp8) else None

    @classmethod
    def scratch_bytes(cls, case: LayerSpec) -> int:
        """Room for every slot, since any of them may be local: its routes, its inner row and its result."""
        sizes = _sizes(case)
        a_row, a_slot = 0, 17 + 2 * sizes.inner + result_dtype(case).itemsize * sizes.outputs
        if cls.input_quantization(case):
            a_row, a_slot = sizes.inputs, a_slot + sizes.inner + (sizes.inputs + sizes.inner) // FP8_BLOCK_SIZE * 4
        return case.max_rows * (a_row + case.config.moe_k * a_slot)

    def __init__(self, case: LayerSpec, weights: ExpertWeights, error_flags: ErrorFlags) -> None:
        from rtp_llm_mori.kernels.fused_moe import FusedMoeKernels  # these import Triton
        from rtp_llm_mori.kernels.gemm.weights import pack

        super().__init__(case, weights, error_flags)
        target, sizes = target_of(case.hardware.arch), _sizes(case)
        common = (target, case.hardware.num_sms, case.format, len(case.placement.local))
        rows = case.matrix_shapes["gate_up"].projections * sizes.inner
        self.problems = {
            "gate_up": heuristics.GemmProblem(*common, rows, sizes.inputs, sizes.panel, first=True),
            "down": heuristics.GemmProblem(*common, sizes.outputs, sizes.inner, sizes.panel, first=False),
        }
        matrices = {name: pack(case, weights, name, target.decode, sizes) for name in self.problems}
        for name, matrix in matrices.items():
            for field, tensor in matrix._asdict().items():
                self.register_buffer(f"{name}_{field}", tensor, persistent=False)
        self.kernels = FusedMoeKernels(case, target, sizes, flags=error_flags.flags, **matrices)

    def run(self, rows: Rows, out: Tensor, expected_pairs: int) -> None:
        chosen = self.settings(expected_pairs)
        self.kernels(rows, out, expected_pairs, chosen["gate_up"], chosen["down"])

    def count_into(self, counts: Tensor, real_rows: Tensor) -> bool:
        self.kernels.count_into(counts, real_rows)
        return True

    def expert_tensors(self) -> list[Tensor]:
        experts = len(self.case.placement.local)
        # What does not start with the experts' axis is stacked panels, with slack after the last expert's.
        return [
            part if len(part) == experts else part[:-TALLEST_TILE].unflatten(0, (experts, -1))
            for part in self.buffers()
        ]

    def default_settings(self, load: int) -> dict[str, Any]:
        return {name: heuristics.choose(problem, bucket(load)) for name, problem in self.problems.items()}

    def candidate_settings(self, knob: str, load: int) -> Iterable[heuristics.Tile]:
        return heuristics.candidates(self.problems[knob], bucket(load))

    def check_setting(self, knob: str, setting: heuristics.Tile) -> None:
        if reason := heuristics.refusal(self.problems[knob], setting):
            raise ValueError(f"{knob} cannot use {setting}: {reason}")

    def warmup(self) -> None:
        """Run batches without work: of every size that has its own kernels, and with every tile."""
        if _interpreted():
            return
        case, most_pairs = self.case, self.case.max_rows * self.case.config.moe_k
        # On AMD, buffers of 2 GiB or more get kernels of their own, so each tile meets every size that may have one.
        a_row = self.scratch_bytes(case) // case.max_rows
        large = [count for count in _buckets(case.max_rows) if case.hardware.is_amd and count * a_row >= 2**31]
        loads = {tuple(self.settings(load).values()): load for load in [*_buckets(most_pairs), *self.pins]}
        counts = {min(2**power, case.max_rows) for power in range(case.max_rows.bit_length() + 1)}
        # The sort also depends on what it does for a tile, and a GEMM on whether there was a sort.
        sorts = {(tiles[0].descriptors, heuristics.has_shortcuts(case, *tiles)): load for tiles, load in loads.items()}
        runs = {*product([1, min(4, case.max_rows), *large], loads.values()), *product(counts, sorts.values())}
        runs |= {(count, count * case.config.moe_k) for count in counts}
        # The largest first, so that the others reuse its memory: torch keeps every block that it has to add.
        for count, load in sorted(runs, reverse=True):
            self._run_idle(count, load)

    def _run_idle(self, count: int, load: int) -> None:
        case, device = self.case, self.case.hardware.device
        hidden, routed = case.config.hidden_size, (count, case.config.moe_k)
        x = torch.empty(count, hidden, dtype=case.dtype, device=device)
        inputs: list[tuple[Tensor, Tensor | None]] = [(x, None)]
        if quantization := self.input_quantization(case):
            blocks = quantization.scales_per_row(hidden)
            inputs.append((x.new_empty(x.shape, dtype=case.fp8_dtype), x.new_empty(count, blocks, dtype=torch.float32)))
        # Routers take float16 results as float32.
        outs = [torch.empty_like(x, dtype=dtype) for dtype in {case.dtype, result_dtype(case)}]
        dtypes, counts = product(ID_DTYPES, (torch.float32, case.dtype)), (None, x.new_zeros(1, dtype=torch.int32))
        for (values, scale), (id_dtype, weight_dtype), live, out in product(inputs, dtypes, counts, outs):
            ids, weights = x.new_full(routed, -1, dtype=id_dtype), x.new_zeros(routed, dtype=weight_dtype)
            self.run(Rows(values, weights, ids, scale, live), out, load)
