"""One body around `aiter.fused_moe`, for every weight format."""

import logging
import time
from collections.abc import Iterator
from itertools import product
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from rtp_llm_mori.executors.aiter.kernel_table import Kernels, KernelTable
from rtp_llm_mori.executors.aiter.layout import repack
from rtp_llm_mori.executors.aiter.library import RECOMMENDED, load, why_unusable
from rtp_llm_mori.executors.aiter.problem import ADDRESSABLE, FP4, Problem
from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.formats import MXFP4, Quantization
from rtp_llm_mori.formats.mxfp4 import MX_BLOCK_SIZE
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.rows import ID_DTYPES, Rows
from rtp_llm_mori.utils.intmath import cdiv, round_up
from rtp_llm_mori.weights import ExpertWeights
from rtp_llm_mori.wire import Wire

_log = logging.getLogger(__name__)

HIDDEN_MULTIPLE = 256
LARGEST_BLOCK = 256  # the sorter pads each expert's pairs to a block
GPT_OSS_ALPHA = 1.702  # built into its kernels


class RocmExperts(Executor):
    """Each call is one launch to rewrite the routes, AITER's own, and one to deliver or check the results."""

    name = "aiter"
    architectures: ClassVar[tuple[str, ...]] = ("gfx942", "gfx950")
    quant_type: ClassVar[str]  # a member of `aiter.QuantType`
    inner_multiple: ClassVar[int]  # what the second GEMM's deepest tile needs
    # In which weights and tokens are multiplied, unless in the card's FP8.
    operands: ClassVar[tuple[torch.dtype, torch.dtype] | None] = None
    rounding: ClassVar[Quantization | None] = None  # what its kernels do to activations, however rows arrive

    def __init__(self, case: LayerSpec, weights: ExpertWeights, error_flags: ErrorFlags) -> None:
        from rtp_llm_mori.kernels.aiter_glue import Glue

        super().__init__(case, weights, error_flags)
        if not (experts := len(case.placement.local)):
            return
        self._aiter, self._problem = aiter, problem = load(), self._problem_of(case)
        parts = repack(case, problem, weights.matrix("gate_up"), weights.gate_up_bias, gated=True)
        parts |= repack(case, problem, weights.matrix("down"), weights.down_bias, gated=False)
        for name, part in parts.items():
            self.register_buffer(name, part, persistent=False)
        if case.format == MXFP4:
            parts |= {name: parts[name].flatten(0, 1) for name in ("w1_scale", "w2_scale")}
        mask = (torch.arange(experts + 1, device=parts["w1"].device) < experts).int()
        self._matrices = (parts.pop("w1"), parts.pop("w2"))
        self._options = {"w1_scale": None, "w2_scale": None, "expert_mask": mask} | parts | problem.call_options()
        self._span, self._table = self._rows_per_call(case), self._kernel_table(case, experts)
        self._padding = problem.hidden - case.config.hidden_size
        self._in_place = aiter.takes_output and not self._padding
        self._glue = Glue(case.placement, problem.top_k, case.config.hidden_size, error_flags.flags, aiter.spare_slots)

    @classmethod
    def declines(cls, case: LayerSpec) -> str | None:
        if case.hardware.arch not in cls.architectures:
            return f"It needs {' or '.join(cls.architectures)}, not {case.hardware.arch}."
        if reason := cls._unsupported(case) or cls._not_asked_for(case) or why_unusable():
            return reason
        problem = cls._problem_of(case)
        if not load().steerable and (problem.interleaved or problem.has_bias or not problem.has_plain_gate):
            return (
                f"This AITER cannot be told how to round activations and which kernels to run; install {RECOMMENDED}."
            )
        try:
            faults = [kernels.fault for kernels in cls._all_kernels(case) if kernels.fault]
        except Exception as error:  # it reads tables that the user may have written, and raises what it likes
            return f"AITER finds no kernels for this layer ({type(error).__name__}: {error})."
        return f"AITER's kernels for this layer {faults[-1]}." if faults else None

    @classmethod
    def input_quantization(cls, case: LayerSpec) -> Quantization | None:
        if cls.rounding is None or cls._problem_of(case).interleaved:
            return None
        return cls.rounding if all(kernels.takes_quantized_rows for kernels in cls._all_kernels(case)) else None

    @classmethod
    def scratch_bytes(cls, case: LayerSpec) -> int:
        """An upper bound, which counts the hungriest of its kernels."""
        problem, rows, experts = cls._problem_of(case), cls._rows_per_call(case), case.placement.most_per_rank + 1
        hidden, inner, pairs = problem.hidden, problem.inner, rows * (problem.top_k + 1)
        sorted_pairs = pairs + experts * LARGEST_BLOCK
        routes = 8 * (pairs + sorted_pairs) + 4 * rows * experts
        copies = 2 + (hidden != case.config.hidden_size)  # the tokens quantised, the result, and the tokens padded
        activations = 4 * pairs * inner
        if case.format == MXFP4:  # some of its kernels work in sorted order, and keep each slot's result
            activations += sorted_pairs * (inner + hidden // MX_BLOCK_SIZE) + 2 * pairs * hidden
        return routes + copies * 2 * rows * hidden + activations

    def expert_tensors(self) -> list[Tensor]:
        return list(self.buffers())

    def count_into(self, counts: Tensor, real_rows: Tensor) -> bool:
        self._glue.count_into(counts, real_rows)
        return True

    def run(self, rows: Rows, out: Tensor, expected_pairs: int) -> None:
        total = out.shape[0]
        for start in range(0, total, self._span):
            stop = min(start + self._span, total)
            span, target = stop - start, out[start:stop]
            kernels = self._table.choose(span, max(cdiv(expected_pairs * span, total * self._problem.top_k), 1))
            x, scale = rows.x[start:stop], None if rows.scale is None else rows.scale[start:stop]
            results = self._launch(kernels, x, scale, *self._glue.routes(rows, start, span), target)
            if self._in_place:
                self._glue.mark(rows, start, target)
            else:
                self._glue.deliver(results, rows, start, target)

    def warmup(self) -> None:
        """AITER compiles a kernel on first use, and FlyDSL again once its grid passes a size that depends on the tile.

        So each choice runs, without work, on the fewest and the most rows of every bucket that it serves.
        """
        case, config = self.case, self.case.config
        x = torch.ones(1, config.hidden_size, dtype=case.dtype, device=case.hardware.device)
        wire = Wire.choose(case, self.input_quantization(case))
        for id_dtype, weight_dtype, counted in product(ID_DTYPES, (torch.float32, case.dtype), (False, True)):
            ids = x.new_full((1, config.moe_k), -1, dtype=id_dtype)
            count = x.new_ones(1, dtype=torch.int32) if counted else None
            rows = Rows(x, torch.ones_like(ids, dtype=weight_dtype), ids, count=count)
            rows = wire.decode(wire.encode(rows)) if wire else rows
            self.run(rows, torch.empty_like(x), 1)  # for the variants of our own kernels

        weights, ids, count = self._glue.routes(rows, 0, 1)
        calls = dict.fromkeys(  # the largest first, so that the others reuse its memory
            (size, kernels)
            for (bucket, _), kernels in reversed(self._table.choices.items())
            for size in (min(1 << bucket, self._span), (1 << bucket) // 2 + 1)
        )
        for done, (size, kernels) in enumerate(calls, 1):
            started = time.monotonic()
            scale = None if rows.scale is None else _repeated(rows.scale, size)
            routes = (_repeated(weights, size), _repeated(ids, size), count)
            self._launch(kernels, _repeated(rows.x, size), scale, *routes, x.new_empty(size, config.hidden_size))
            if (seconds := time.monotonic() - started) > 5 and case.placement.rank == 0:
                _log.info(f"AITER compiled its kernels for call {done} of {len(calls)} in {seconds:.0f} s")

    def _launch(
        self,
        kernels: Kernels,
        x: Tensor,
        scale: Tensor | None,
        weights: Tensor,
        ids: Tensor,
        count: Tensor,
        out: Tensor,
    ) -> Tensor:
        if self._padding:
            x = F.pad(x, (0, self._padding))
        elif x.data_ptr() % 16:
            x = x.clone()
        if scale is not None and scale.dtype == torch.uint8:
            x, scale = x.view(FP4), scale.view(torch.float8_e8m0fnu)
        options: dict[str, Any] = {"a1_scale": scale, "num_local_tokens": count}
        if self._aiter.steerable:
            options["_metadata_transform"] = kernels.instead
        if self._in_place:
            options["output"] = out
        return self._aiter.fused_moe(x, *self._matrices, weights, ids, **options, **self._options)

    @classmethod
    def _unsupported(cls, case: LayerSpec) -> str | None:
        problem, activation, hidden = cls._problem_of(case), case.activation, case.config.hidden_size
        if case.dtype != torch.bfloat16:
            return f"Its activations are bfloat16, not {case.dtype}."
        if activation.kind not in (("silu", "gpt_oss") if case.format == MXFP4 else ("silu",)):
            return f"It does not run {activation.kind}: some of AITER's kernels ignore the activation asked for."
        if activation.kind == "gpt_oss" and activation.alpha != GPT_OSS_ALPHA:
            return f"Its swiglu_alpha is {GPT_OSS_ALPHA}, not {activation.alpha}."
        if case.format != MXFP4 and (case.has_bias or not problem.has_plain_gate):
            return (
                f"AITER's {case.format.name} kernels may silently drop {'biases' if case.has_bias else 'swiglu_limit'}."
            )
        if hidden != problem.hidden and not problem.interleaved:
            return f"It needs a hidden_size that is a multiple of {HIDDEN_MULTIPLE}, not {hidden}."
        stored = case.placement.most_per_rank * 2 * problem.inner * problem.hidden
        if stored // (2 if case.format == MXFP4 else 1) >= ADDRESSABLE:
            return "A rank's gate_up weights are too large for AITER's 32-bit offsets; use more ranks."
        return None

    @classmethod
    def _not_asked_for(cls, case: LayerSpec) -> str | None:
        """Why neither the checkpoint nor the user wants activations treated as this executor treats them."""
        return None

    @classmethod
    def _problem_of(cls, case: LayerSpec) -> Problem:
        config = case.config
        sizes = round_up(config.hidden_size, HIDDEN_MULTIPLE), round_up(config.intermediate_size, cls.inner_multiple)
        operands = cls.operands or (case.fp8_dtype, case.fp8_dtype)
        return Problem(*sizes, config.moe_k, cls.quant_type, *operands, case.activation, case.has_bias)

    @classmethod
    def _rows_per_call(cls, case: LayerSpec) -> int:
        return min(case.max_rows, cls._problem_of(case).rows_per_call)

    @classmethod
    def _kernel_table(cls, case: LayerSpec, experts: int) -> KernelTable:
        return KernelTable(cls._problem_of(case), experts, cls._rows_per_call(case), case.placement.ep_size)

    @classmethod
    def _all_kernels(cls, case: LayerSpec) -> Iterator[Kernels]:
        """Those of every rank, so that all reach one verdict."""
        placement = case.placement
        for experts in sorted({len(placement.experts_of(rank)) for rank in range(placement.ep_size)} - {0}):
            yield from cls._kernel_table(case, experts).choices.values()


def _repeated(row: Tensor, times: int) -> Tensor:
    return row.expand(times, -1).contiguous()
