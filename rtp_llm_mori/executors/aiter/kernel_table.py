"""What AITER's tuned table will choose for a layer. Some of its kernels break the rules that the rest keep."""

from dataclasses import dataclass

import torch

from rtp_llm_mori.executors.aiter.library import load
from rtp_llm_mori.spec.layer_spec import LayerSpec


@dataclass(frozen=True)
class KernelTable:
    """The rows for a layer's shape on this card, at any number of tokens."""

    rows: tuple[dict[str, str], ...]

    @classmethod
    def of(cls, case: LayerSpec, inner: int, quant_type: str, operands: torch.dtype) -> "KernelTable":
        """It covers every rank's number of experts, so that all ranks reach one verdict."""
        config, placement, hardware = case.config, case.placement, case.hardware
        shape = {"cu_num": hardware.num_sms, "model_dim": config.hidden_size, "inter_dim": inner}
        kind = (f"QuantType.{quant_type}", str(operands), str(operands))
        counts = (placement.most_per_rank, len(placement.experts_of(placement.ep_size - 1)))
        return cls(
            tuple(
                row
                for row in load().tuned_rows
                if (row["q_type"], row["q_dtype_a"], row["q_dtype_w"]) == kind
                and all(_number(row, column) == size for column, size in shape.items())
                and _number(row, "topk") == config.moe_k
                and _number(row, "expert") in counts
            )
        )

    @property
    def ignores_the_mask(self) -> bool:
        """Flat kernels skip the sorter silently, and the mxmoe ones raise."""
        return any(_number(row, "flat") or "mxmoe" in row["kernelName1"] + row["kernelName2"] for row in self.rows)

    @property
    def quantizes_in_kernel(self) -> bool:
        return any(_number(row, "xbf16") or "blockscaleBf16" in row["kernelName1"] for row in self.rows)

    @property
    def has_assembly_first_stage(self) -> bool:
        return any("fmoe_stage1" in row["kernelName1"] for row in self.rows)

    @property
    def splits_k(self) -> bool:
        return any(_number(row, "ksplit") > 1 for row in self.rows)


def _number(row: dict[str, str], column: str) -> float:
    """Merging tables leaves cells empty and turns integers into floats."""
    return float(row.get(column) or 0)
