from sglang.srt.models.glm4_moe import Glm4MoeForCausalLM
from sglang.srt.models.gpt_oss import GptOssForCausalLM
from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM

EntryClass = [Glm4MoeForCausalLM, GptOssForCausalLM, Qwen3MoeForCausalLM]
