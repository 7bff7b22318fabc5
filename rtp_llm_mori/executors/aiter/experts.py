"""One body around `aiter.fused_moe`, and what each weight format adds to it."""

import math
import os
from itertools import product
from typing import ClassVar

import torch
from torch import Tensor

from rtp_llm_mori.executors.aiter.kernel_table import KernelTable
from rtp_llm_mori.executors.aiter.layout import repack
from rtp_llm_mori.executors.aiter.library import load, why_unusable
from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.formats import BF16, FP8_BLOCK, FP8_CHANNEL, MXFP4, Quantization
from rtp_llm_mori.formats.mxfp4 import MX_BLOCK_SIZE
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.rows import ID_DTYPES, Rows
from rtp_llm_mori.weights import ExpertWeights
from rtp_llm_mori.wire import Wire

HIDDEN_MULTIPLE = 256
ADDRESSABLE = 2**31  # AITER's kernels index with 32 bits
LARGEST_BLOCK = 256  # the sorter pads each expert's pairs to a block


class RocmExperts(Executor):
    """Each call is one launch to rewrite the routes, AITER's own, and one to copy the live results out."""

    name = "aiter"
    architectures: ClassVar[tuple[str, ...]] = ("gfx942", "gfx950")
    quant_type: ClassVar[str]  # a member of `aiter.QuantType`
    inner_multiple: ClassVar[int]  # what the second GEMM's deepest tile needs

    def __init__(self, case: LayerSpec, weights: ExpertWeights, error_flags: ErrorFlags) -> None:
        from rtp_llm_mori.kernels.aiter_glue import Glue

        super().__init__(case, weights, error_flags)
        if not (experts := len(case.placement.local)):
            return
        aiter, inner = load(), self._inner(case)
        w1, w1_scale = repack(case, weights.gate_up, weights.gate_up_scale, inner, gated=True)
        w2, w2_scale = repack(case, weights.down, weights.down_scale, inner, gated=False)
        mask = (torch.arange(experts + 1, device=w1.device) < experts).int()
        parts = {"w1_scale": w1_scale, "w2_scale": w2_scale, "expert_mask": mask}
        for name, part in (parts | {"w1": w1, "w2": w2}).items():
            self.register_buffer(name, part, persistent=False)
        self._fused_moe, self._matrices = aiter.fused_moe, (w1, w2)
        quant_type = getattr(aiter.quant_types, self.quant_type)
        self._options = parts | {"activation": aiter.silu, "quant_type": quant_type, "dtype": case.dtype}
        self._glue = Glue(case.placement, case.config.moe_k, case.config.hidden_size, error_flags.flags)
        self._span = self._rows_per_call(case)

    @classmethod
    def declines(cls, case: LayerSpec) -> str | None:
        if case.hardware.arch not in cls.architectures:
            return f"It needs {' or '.join(cls.architectures)}, not {case.hardware.arch}."
        if reason := cls._unsupported(case) or why_unusable():
            return reason
        if cls._kernel_table(case).ignores_the_mask:
            return "AITER's tuned table gives this shape kernels that cannot skip an empty or foreign slot."
        if (reason := cls._changes_precision(case)) and case.config.executor.lower() != cls.name:
            return f"{reason}; set executor to {cls.name} to accept that."
        return None

    @classmethod
    def scratch_bytes(cls, case: LayerSpec) -> int:
        """An upper bound. Which kernels AITER picks is not known here, so it counts the hungriest."""
        config, inner, rows = case.config, cls._inner(case), cls._rows_per_call(case)
        pairs = rows * (config.moe_k + 1)
        sorted_pairs = pairs + (case.placement.most_per_rank + 1) * LARGEST_BLOCK
        routes = 8 * (pairs + sorted_pairs) + 4 * rows * (case.placement.most_per_rank + 1)
        tokens = 4 * rows * config.hidden_size  # their quantised copy, and the result
        activations = 4 * pairs * inner
        if case.format == MXFP4:  # some of its kernels work in sorted order, and keep each slot's result
            activations += sorted_pairs * (inner + config.hidden_size // MX_BLOCK_SIZE) + 2 * pairs * config.hidden_size
        return routes + tokens + activations

    def run(self, rows: Rows, out: Tensor, expected_pairs: int) -> None:
        x, scale, total = rows.x, rows.scale, out.shape[0]
        if x.data_ptr() % 16:
            x = x.clone()
        if scale is not None and scale.dtype == torch.uint8:
            x, scale = x.view(torch.float4_e2m1fn_x2), scale.view(torch.float8_e8m0fnu)
        for start in range(0, total, self._span):
            stop = min(start + self._span, total)
            weights, ids, count = self._glue.routes(rows, start, stop - start)
            results = self._fused_moe(
                x[start:stop],
                *self._matrices,
                weights,
                ids,
                a1_scale=None if scale is None else scale[start:stop],
                num_local_tokens=count,
                **self._options,
            )
            self._glue.deliver(results, rows, start, out[start:] if start else out)

    def warmup(self) -> None:
        """AITER chooses kernels by the next power of two of the rows, and compiles each on first use."""
        case, config = self.case, self.case.config
        wire = Wire.choose(case, self.input_quantization(case))
        sizes = {min(1 << bits, self._span) for bits in range(self._span.bit_length() + 1)}
        calls = [(size, torch.int32, torch.float32, False) for size in sorted(sizes)]
        calls += product([1], ID_DTYPES, (torch.float32, case.dtype), (False, True))  # the variants of our own two
        for size, id_dtype, weight_dtype, counted in calls:
            x = torch.ones(size, config.hidden_size, dtype=case.dtype, device=case.hardware.device)
            ids = x.new_full((size, config.moe_k), case.placement.local.start, dtype=id_dtype)
            count = x.new_full((1,), size, dtype=torch.int32) if counted else None
            rows = Rows(x, torch.ones_like(ids, dtype=weight_dtype), ids, count=count)
            self.run(wire.decode(wire.encode(rows)) if wire else rows, torch.empty_like(x), size)

    @classmethod
    def _unsupported(cls, case: LayerSpec) -> str | None:
        config, activation = case.config, case.activation
        if case.dtype != torch.bfloat16:
            return f"Its activations are bfloat16, not {case.dtype}."
        if activation.kind != "silu":
            return f"It runs silu, not {activation.kind}: some of AITER's kernels ignore the activation asked for."
        if activation.limit != math.inf:
            return "Most of AITER's kernels silently drop swiglu_limit."
        if case.has_bias:
            return "Most of AITER's kernels silently drop biases."
        if config.hidden_size % HIDDEN_MULTIPLE:
            return f"It needs a hidden_size that is a multiple of {HIDDEN_MULTIPLE}, not {config.hidden_size}."
        stored = case.placement.most_per_rank * 2 * cls._inner(case) * config.hidden_size
        if stored // (2 if case.format == MXFP4 else 1) >= ADDRESSABLE:
            return "A rank's gate_up weights are too large for AITER's 32-bit offsets; use more ranks."
        return None

    @classmethod
    def _changes_precision(cls, case: LayerSpec) -> str | None:
        """How activations would be treated otherwise than the checkpoint expects."""
        return None

    @classmethod
    def _kernel_table(cls, case: LayerSpec) -> KernelTable:
        dtypes = {BF16: torch.bfloat16, MXFP4: torch.float4_e2m1fn_x2}
        return KernelTable.of(case, cls._inner(case), cls.quant_type, dtypes.get(case.format, case.fp8_dtype))

    @classmethod
    def _inner(cls, case: LayerSpec) -> int:
        return math.ceil(case.config.intermediate_size / cls.inner_multiple) * cls.inner_multiple

    @classmethod
    def _rows_per_call(cls, case: LayerSpec) -> int:
        """So many that a 16-bit buffer with a row for each slot can be addressed."""
        row_bytes = 2 * (case.config.moe_k + 1) * max(case.config.hidden_size, 2 * cls._inner(case))
        return min(case.max_rows, 1 << ((ADDRESSABLE - 1) // row_bytes).bit_length() - 1)


class RocmExpertsBf16(RocmExperts):
    formats = (BF16,)
    quant_type = "No"
    inner_multiple = 128


class RocmExpertsFp8PerChannel(RocmExperts):
    formats = (FP8_CHANNEL,)
    quant_type = "per_Token"
    inner_multiple = 256

    @classmethod
    def input_quantization(cls, case: LayerSpec) -> Quantization | None:
        return None if cls._kernel_table(case).quantizes_in_kernel else Quantization.FP8_TOKEN


class RocmExpertsFp8PerBlock(RocmExperts):
    formats = (FP8_BLOCK,)
    quant_type = "per_1x128"
    inner_multiple = 128

    @classmethod
    def input_quantization(cls, case: LayerSpec) -> Quantization | None:
        """The assembly first stage reads its scales transposed, which AITER arranges only for its own."""
        tuned, in_kernel = cls._kernel_table(case), os.environ.get("AITER_XBFLOAT16", "0") != "0"
        refuses = in_kernel or tuned.quantizes_in_kernel or tuned.has_assembly_first_stage
        return None if refuses else Quantization.FP8_BLOCK


class RocmExpertsFp4PerGroup(RocmExperts):
    """MXFP4 weights and MXFP4 activations."""

    formats = (MXFP4,)
    architectures = ("gfx950",)
    quant_type = "per_1x32"
    inner_multiple = 256

    @classmethod
    def input_quantization(cls, case: LayerSpec) -> Quantization | None:
        return None if cls._may_split_k(case) or cls._kernel_table(case).quantizes_in_kernel else Quantization.MXFP4

    @classmethod
    def _changes_precision(cls, case: LayerSpec) -> str | None:
        if not case.config.fp4_activations:
            return "AITER would round activations to FP4, which this checkpoint was not made for"
        if cls._may_split_k(case):
            return "This AITER, lacking FlyDSL or tuned to split K, rounds activations to FP4 in large batches only"
        return None

    @classmethod
    def _may_split_k(cls, case: LayerSpec) -> bool:
        """Such kernels take bfloat16 rows, and would drop the scales of quantised ones."""
        uses_flydsl = load().has_flydsl and os.environ.get("AITER_FLYDSL_FORCE", "1") == "1"
        return not uses_flydsl or cls._kernel_table(case).splits_k
