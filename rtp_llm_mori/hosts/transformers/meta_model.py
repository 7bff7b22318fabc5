"""A model on the meta device, built from its config.json."""

from itertools import product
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
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rtp_llm_mori.formats import DENSE_FORMATS
from rtp_llm_mori.hosts.transformers.families import standardize
from rtp_llm_mori.hosts.transformers.hub import CONFIG, GENERATION_CONFIG, ModelFiles, config_sections
from rtp_llm_mori.hosts.transformers.quant_config import SECTION_KEYS
from rtp_llm_mori.utils.errors import describe

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DENSE_FORMATS}
_DTYPE_KEYS = ("dtype", "torch_dtype")


def build_meta_model(files: ModelFiles, dtype: torch.dtype | str) -> Any:
    """What `AutoModelForCausalLM` would build, or else the multimodal model, unquantised. No remote code runs."""
    settings = files.read_json(CONFIG)
    dtype = saved_dtype(settings) if str(dtype).lower() == "auto" else _dtype(dtype)
    sections = config_sections(settings)
    for section, key in product(sections, (*SECTION_KEYS, *_DTYPE_KEYS)):
        section.pop(key, None)
    settings["model_type"] = model_type = _model_type(files, settings)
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
    standardize(model)
    return model.eval()


def saved_dtype(settings: dict[str, Any]) -> torch.dtype:
    named = (section.get(key) for section in config_sections(settings) for key in _DTYPE_KEYS)
    return _dtype(next(filter(None, named), "bfloat16"))


def _model_type(files: ModelFiles, settings: dict[str, Any]) -> str:
    """One that Transformers does not know may be a known architecture under a new name, as Kimi-K2 is DeepSeek-V3."""
    if (model_type := str(settings.get("model_type"))) in CONFIG_MAPPING:
        return model_type
    architectures = settings.get("architectures")
    for known, architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if architectures == [architecture]:
            model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[known]]
            return str(model_class.config_class.model_type)  # several types may share the class
    raise ValueError(f"{files.name} has model_type {model_type!r}, which Transformers {__version__} does not know")


def _dtype(asked: object) -> torch.dtype:
    name = str(asked).lower().removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError(f"dtype is {asked!r}; choose one of auto, {', '.join(DTYPES)}")
    return DTYPES[name]
