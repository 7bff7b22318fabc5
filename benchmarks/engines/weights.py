"""Seeded random weights and prompts, and gpt-oss's logprobs in float32."""

import random
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from rtp_llm_mori.formats.mxfp4 import dequantize_mxfp4

SPREAD = 0.02  # of the weights


def prompts(count: int, length: int, vocabulary: int, seed: int = 0) -> list[list[int]]:
    draw = random.Random(seed)
    return [draw.choices(range(vocabulary), k=length) for _ in range(count)]


def checkpoint(folder: Path, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """The tensors that a checkpoint of this config would hold."""
    model, method = _skeleton(folder)
    for name, parameter in model.named_parameters():
        stem, _, part = name.rpartition(".")
        if not stem.endswith("experts") or part.endswith("bias"):
            yield name, _values(name, parameter.shape, device)
        elif method == "mxfp4":
            codes, scales = _mxfp4(name, parameter.shape, device)
            yield from ((f"{name}_blocks", codes.unflatten(-1, (-1, 16))), (f"{name}_scales", scales))
        else:
            names = part.removesuffix("_proj").split("_")
            for expert, matrices in enumerate(_values(name, parameter.shape, device)):
                for projection, matrix in zip(names, matrices.chunk(len(names)), strict=True):
                    yield from _stored(f"{stem}.{expert}.{projection}_proj.weight", matrix, method)


@torch.no_grad()
def float32_logprobs(folder: Path, texts: list[list[int]], device: torch.device) -> list[float]:
    """Of each token after a text's first, by Transformers. Each module holds its weights only while it runs."""
    model, _ = _skeleton(folder)

    def fill(module: torch.nn.Module, _: object) -> None:
        for part, parameter in list(module.named_parameters(recurse=False)):
            name = f"{names[module]}.{part}"
            if part.endswith("_proj"):
                values = dequantize_mxfp4(*_mxfp4(name, parameter.shape, device)).mT
            else:
                values = _values(name, parameter.shape, device)
            setattr(module, part, torch.nn.Parameter(values.float()))

    def empty(module: torch.nn.Module, *_: object) -> None:
        module.to_empty(device="meta", recurse=False)

    names = {module: name for name, module in model.named_modules() if list(module.parameters(recurse=False))}
    for module in names:
        module.register_forward_pre_hook(fill)
        module.register_forward_hook(empty)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    tokens = torch.tensor(texts, device=device)
    logprobs = model(tokens, use_cache=False).logits[:, :-1].log_softmax(-1)
    return logprobs.gather(2, tokens[:, 1:, None]).flatten().tolist()


def _skeleton(folder: Path) -> tuple[torch.nn.Module, str | None]:
    config = AutoConfig.from_pretrained(folder)
    method = vars(config).pop("quantization_config", {}).get("quant_method")
    with torch.device("meta"):
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32, **eager).eval(), method


def _seeded(name: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


def _values(name: str, shape: torch.Size, device: torch.device) -> Tensor:
    """vLLM's own dummy weights are all near zero, and would send every token to the same experts."""
    values = torch.empty(shape, dtype=torch.bfloat16, device=device)
    if "norm" in name:
        return values.fill_(1)
    return values.normal_(0, 1 if "embed" in name else SPREAD, generator=_seeded(name, device))


def _mxfp4(name: str, shape: torch.Size, device: torch.device) -> tuple[Tensor, Tensor]:
    experts, columns, rows = shape
    seed, kind = _seeded(name, device), {"dtype": torch.uint8, "device": device}
    codes = torch.randint(256, (experts, rows, columns // 2), generator=seed, **kind)
    return codes, torch.randint(119, 121, (experts, rows, columns // 32), generator=seed, **kind)  # about SPREAD


def _stored(name: str, matrix: Tensor, method: str | None) -> Iterator[tuple[str, Tensor]]:
    if method == "fp8":
        scale = SPREAD / 64
        yield f"{name}_scale_inv", torch.full([size // 128 for size in matrix.shape], scale, device=matrix.device)
        matrix = (matrix / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    yield name, matrix
