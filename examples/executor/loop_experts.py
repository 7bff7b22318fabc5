"""An executor in a package of its own. It uses only what docs/extending.md describes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rtp_llm_mori import ErrorFlag, ErrorFlags, Executor, ExpertWeights, LayerSpec, Rows
from rtp_llm_mori.formats import BF16, FP16, FP32


class LoopExperts(Executor):
    """Unquantised SwiGLU experts, one after another."""

    name = "loop"
    formats = (BF16, FP16, FP32)
    capturable = False  # it reads the count and the ids on the host
    writes_float32 = True  # it computes in float32, so no float16 result overflows before it is weighted

    @classmethod
    def declines(cls, case: LayerSpec) -> str | None:
        if case.has_bias:
            return "It adds no biases."
        if case.activation.kind != "silu":
            return f"Its activation is silu, not {case.activation.kind}."
        if case.activation.limit != math.inf:
            return "It does not clamp to swiglu_limit."
        if case.config.executor.lower() != cls.name:  # or installing it would displace the faster built-in ones
            return "It is slow, so it runs only when asked for by name."
        return None

    def __init__(self, case: LayerSpec, weights: ExpertWeights, error_flags: ErrorFlags) -> None:
        super().__init__(case, weights, error_flags)
        # Copies, since a slice would keep the other ranks' experts alive.
        self.register_buffer("gate_up", weights.gate_up.clone(), persistent=False)
        self.register_buffer("down", weights.down.clone(), persistent=False)

    def run(self, rows: Rows, out: Tensor, expected_pairs: int) -> None:
        live = len(out) if rows.count is None else int(rows.count)
        if live > len(out):
            self.error_flags.report(ErrorFlag.OVERFLOW)
            out.fill_(torch.nan)
            return
        ids, total = rows.ids[:live], torch.zeros_like(out[:live], dtype=torch.float32)
        for expert, gate_up, down in zip(self.case.placement.local, self.gate_up, self.down, strict=True):
            row, slot = torch.where(ids == expert)
            gate, up = F.linear(rows.x[row].float(), gate_up.float()).chunk(2, 1)
            results = F.linear(F.silu(gate) * up, down.float())
            # A row may name an expert twice. Unlike index_add_, this sums in a fixed order on a GPU.
            total.index_put_((row,), results * rows.weights[row, slot, None], accumulate=True)
        if (bad := (ids >= self.case.config.expert_num).any(1)).any():
            self.error_flags.report(ErrorFlag.BAD_ID)
            total[bad] = torch.nan
        out[:live] = total
