"""Everything that routers and executors are chosen by and built from."""

from dataclasses import dataclass
from functools import cached_property

import torch

from rtp_llm_mori.config import MoeConfig
from rtp_llm_mori.formats import FP8_BLOCK, FP8_CHANNEL, MXFP4, Format, Quantization
from rtp_llm_mori.formats.base import MatrixShape, expert_shapes
from rtp_llm_mori.spec.activation import Activation
from rtp_llm_mori.spec.placement import Placement


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    arch: str  # "cpu", "sm_90", "gfx942", ...
    num_sms: int  # compute units or streaming multiprocessors
    name: str
    memory: int = 0  # bytes on the card; 0 where it is not one

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")


def probe(device: torch.device) -> Hardware:
    """The one place that asks what a device is."""
    if device.type != "cuda":
        return Hardware(device, device.type, 1, device.type)
    card = torch.cuda.get_device_properties(device)
    arch = card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    return Hardware(device, arch, card.multi_processor_count, card.name, card.total_memory)


@dataclass(frozen=True)
class LayerSpec:
    """One kind of layer on one rank."""

    config: MoeConfig
    hardware: Hardware
    placement: Placement
    format: Format
    dtype: torch.dtype  # of the activations
    has_bias: bool = False
    ranks_per_node: tuple[int, ...] = (1,)  # runs of consecutive ranks that share a host

    @cached_property
    def activation(self) -> Activation:
        return Activation.of(self.config)

    @cached_property
    def matrix_shapes(self) -> dict[str, MatrixShape]:
        return expert_shapes(self.config.hidden_size, self.config.intermediate_size, self.activation.gated)

    @property
    def activation_quantization(self) -> Quantization | None:
        """How the checkpoint lets an executor quantise activations. It need not."""
        if self.format == MXFP4:
            if self.config.fp4_activations:
                return Quantization.MXFP4
            return Quantization.MXFP8 if self.config.fp8_activations else None
        return {FP8_BLOCK.name: Quantization.FP8_BLOCK, FP8_CHANNEL.name: Quantization.FP8_TOKEN}.get(self.format.name)

    @property
    def senders(self) -> int:
        """How many ranks' tokens a round can bring to a rank."""
        return 1 if self.config.partial_sums else self.placement.ep_size

    @property
    def max_rows(self) -> int:
        """The most rows that one round can bring to a rank."""
        return self.config.max_tokens_per_rank * self.senders

    @property
    def sum_dtype(self) -> torch.dtype:
        """Of one rank's part of a token's sum, which can overflow float16 where the whole fits."""
        return torch.float32 if self.dtype == torch.float16 else self.dtype

    @property
    def out_dtype(self) -> torch.dtype:
        """Of what the layer returns."""
        return self.sum_dtype if self.config.partial_sums else self.dtype

    @property
    def fp8_dtype(self) -> torch.dtype:
        """The FP8 encoding that this hardware multiplies."""
        return torch.float8_e4m3fnuz if self.hardware.arch == "gfx942" else torch.float8_e4m3fn
