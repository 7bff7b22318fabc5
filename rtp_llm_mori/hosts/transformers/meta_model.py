"""A model on the meta device, built from its config.json."""

from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    __version__,
)

from rtp_llm_mori.formats import DENSE_FORMATS
from rtp_llm_mori.hosts.transformers.hub import CONFIG, GENERATION_CONFIG, ModelFiles
from rtp_llm_mori.hosts.transformers.quant_config import QuantConfig
from rtp_llm_mori.utils.errors import describe

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DENSE_FORMATS}


def build_meta_model(files: ModelFiles, dtype: torch.dtype | str) -> tuple[Any, QuantConfig]:
    """What `AutoModelForCausalLM` would build, or else the multimodal model. No remote code runs."""
    settings = files.read_json(CONFIG)
    sections = [section for section in (settings, settings.get("text_config")) if isinstance(section, dict)]
    quant_config = QuantConfig.of(_take(sections, "quantization_config"))
    saved_dtype = _take(sections, "dtype", "torch_dtype") or "bfloat16"
    dtype = _dtype(saved_dtype if str(dtype).lower() == "auto" else dtype)
    model_type = str(settings.get("model_type"))
    if model_type not in CONFIG_MAPPING:
        raise ValueError(f"{files.name} has model_type {model_type!r}, which Transformers {__version__} does not know")
    try:
        config = CONFIG_MAPPING[model_type].from_dict(dict(settings), name_or_path=files.name)
        auto = AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText
        with torch.device("meta"):
            model = auto.from_config(config, dtype=dtype, trust_remote_code=False)
    except Exception as error:
        reason = " ".join(describe(error).split()).partition(" Model type should be")[0]
        if isinstance(error, KeyError):  # as from its table of activations
            unknown = (f"{key} is {value!r}" for it in sections for key, value in it.items() if error.args == (value,))
            reason = next((f"{setting}, which it does not know" for setting in unknown), reason)
        raise ValueError(f"Transformers cannot build a model from {files.folder / CONFIG}: {reason}") from error
    model.config.name_or_path = model.name_or_path = files.name
    if files.has(GENERATION_CONFIG):
        model.generation_config = GenerationConfig.from_dict(files.read_json(GENERATION_CONFIG))
    return model.eval(), quant_config


def _take(sections: list[dict[str, Any]], *keys: str) -> Any:
    """Remove every copy of a setting, and return the outermost."""
    values = [section.pop(key, None) for section in sections for key in keys]
    return next(filter(None, values), None)


def _dtype(asked: object) -> torch.dtype:
    name = str(asked).lower().removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError(f"dtype is {asked!r}; choose one of auto, {', '.join(DTYPES)}")
    return DTYPES[name]
