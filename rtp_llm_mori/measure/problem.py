"""The kind of layer to measure."""

from dataclasses import dataclass
from typing import Any

import torch

from rtp_llm_mori.config import SHAPE_FIELDS, MoeConfig
from rtp_llm_mori.formats import DENSE_FORMATS, FORMATS_BY_NAME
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
        from rtp_llm_mori.hosts.transformers.hub import ModelFiles
        from rtp_llm_mori.hosts.transformers.meta_model import build_meta_model
        from rtp_llm_mori.hosts.transformers.model_config import experts_modules, model_fields
        from rtp_llm_mori.hosts.transformers.tokenizer import quiet_libraries

        quiet_libraries(show_progress=False)
        model, quant_config = build_meta_model(ModelFiles(name), "auto")
        if not (modules := experts_modules(model)):
            raise ValueError(f"{name} has no standard experts module; give the layer's shape by flags instead")
        options, dtype = model_fields(modules), model.config.dtype
        format = format or (quant_config.experts or DENSE_FORMATS[dtype]).name
        if FORMATS_BY_NAME[format].quantized:
            options["activation_dtype"] = str(dtype).removeprefix("torch.")
        options["fp4_activations"] = quant_config.fp4_activations and FORMATS_BY_NAME[format] == quant_config.experts
        return cls(options, format, any(module.has_bias for module in modules.values()), name)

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
