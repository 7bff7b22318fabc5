"""What a few families need before they look like the rest."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rtp_llm_mori import FusedMoe


def standardize(model: Any) -> None:
    """Give Llama 4's blocks a standard experts module. Its own runs every expert on every token."""
    for path, block in list(model.named_modules()):
        if type(block).__name__ == "Llama4TextMoe":
            model.set_submodule(path, Llama4Moe(block, model.config.get_text_config()))


class Llama4Moe(nn.Module):
    def __init__(self, block: Any, config: Any) -> None:
        super().__init__()
        self.top_k = block.top_k
        self.experts, self.router, self.shared_expert = block.experts, block.router, block.shared_expert
        act_fn = self.experts.act_fn
        vars(self.experts).update(
            config=config,
            has_gate=True,
            has_bias=False,
            is_transposed=True,
            is_concatenated=True,
            moe_fields={"weight_on_input": True},
            _apply_gate=lambda gate_up: act_fn(gate_up.chunk(2, -1)[0]) * gate_up.chunk(2, -1)[1],
        )

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        tokens = hidden_states.flatten(0, -2)
        scores, logits = self.router(tokens)
        ids = torch.topk(logits, self.top_k).indices
        return self.shared_expert(tokens) + self.experts(tokens, ids, scores.gather(1, ids)), logits


def untie_experts(model: Any, paths: Collection[str]) -> dict[str, str]:
    """The experts modules that share another's weights, as DiffusionGemma's two stacks do, each with that other."""
    tied = {}
    for target, source in list(model.all_tied_weights_keys.items()):
        if (path := target.rpartition(".")[0]) in paths:
            tied[path] = source.rpartition(".")[0]
            del model.all_tied_weights_keys[target]
    return tied


def call_order(config: Any, layers: Sequence[FusedMoe]) -> list[FusedMoe]:
    """The layers of one pass. Inkling2-Loop runs its middle ones several times."""
    config = config.get_text_config()
    if not hasattr(config, "loop_num_passes"):
        return list(layers)
    start, end = config.loop_layer_index_start, config.loop_layer_index_end
    numbers = [*range(start), *list(range(start, end)) * config.loop_num_passes, *range(end, config.num_hidden_layers)]
    return [layer for number in numbers for layer in layers if layer.number == number]


def serve_skipped_experts(model: nn.Module) -> None:
    """ERNIE-VL passes over its vision experts when it has no image, but another rank may have one."""

    def after_block(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        is_visual = args[1] if len(args) > 1 else kwargs.get("moe_mm_token_type_ids")
        if is_visual is None or not is_visual.any():
            block.vision_moe.experts.moe.idle()

    for block in model.modules():
        if hasattr(block, "vision_moe"):
            block.register_forward_hook(after_block, with_kwargs=True)
