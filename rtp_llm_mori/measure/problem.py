"""The kind of layer to measure."""

from dataclasses import dataclass
from typing import Any

import torch

from rtp_llm_mori.config import SHAPE_FIELDS, MoeConfig
from rtp_llm_mori.formats import FORMATS_BY_NAME
from rtp_llm_mori.measure.reference import RandomLayer


@dataclass(frozen=True)
class Problem:
    options: dict[str, Any]  # `MoeConfig` fields
    format: str
    bias: bool = False
    model: str = ""

    def __post_init__(self) -> None:
        if self.format not in FORMATS_BY_NAME:
            raise ValueError(f"format is {self.format!r}; it must be one of {', '.join(FORMATS_BY_NAME)}")
        if missing := [name for name in SHAPE_FIELDS if not self.options.get(name)]:
            raise ValueError(f"the layer's shape lacks {', '.join(missing)}")
        try:
            MoeConfig(**self.options)
        except TypeError as error:
            raise ValueError(str(error)) from None

    @classmethod
    def of_model(cls, name: str, format: str | None = None) -> "Problem":
        """From its config.json alone, and in its own format unless another is given."""
        from rtp_llm_mori.hosts.transformers.description import Experts
        from rtp_llm_mori.hosts.transformers.tokenizer import quiet_libraries

        quiet_libraries(show_progress=False)
        experts = Experts.of(name, FORMATS_BY_NAME[format] if format else None)
        experts.fields.pop("weight_on_input", None)  # no router or executor sees it
        return cls(experts.fields, experts.format.name, experts.has_bias, name)

    def __str__(self) -> str:
        shape = ",".join(str(self.options[name]) for name in SHAPE_FIELDS)
        return f"{self.model or shape} {self.format}"

    @property
    def settings(self) -> dict[str, Any]:
        """The options other than the shape."""
        return {name: value for name, value in self.options.items() if name not in SHAPE_FIELDS}

    @property
    def config(self) -> MoeConfig:
        return MoeConfig(**self.options)

    def layer(self, device: torch.device) -> RandomLayer:
        return RandomLayer(self.config, FORMATS_BY_NAME[self.format], device, self.bias)
