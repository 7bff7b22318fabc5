from typing import Any

class Option:
    @property
    def name(self) -> str: ...
    @property
    def help(self) -> str: ...
    @property
    def env(self) -> str: ...
    @property
    def choices(self) -> list[str]: ...
    @property
    def default(self) -> bool | int | float | str: ...
    def parse(self, text: str, source: str) -> bool | int | float | str: ...

class MoeConfig:
    hidden_size: int
    intermediate_size: int
    expert_num: int
    moe_k: int
    layer_num: int
    expert_group_num: int
    activation: str
    swiglu_limit: float
    swiglu_alpha: float
    situ_beta: float
    situ_linear_beta: float
    activation_dtype: str
    fp4_activations: bool
    fp8_activations: bool
    weight_on_input: bool
    tp_size: int
    partial_sums: bool
    use_mori_ep: bool
    fake_balance_expert: bool
    max_tokens_per_rank: int
    timeout_s: float
    router: str
    executor: str
    wire_format: str
    placement_file: str
    redundant_expert: int
    rebalance_steps: int
    save_load_file: str
    tuning_file: str
    def __init__(self, **fields: Any) -> None: ...
    @staticmethod
    def from_env(**fields: Any) -> MoeConfig: ...
    @staticmethod
    def options() -> list[Option]: ...
    def replace(self, **fields: Any) -> MoeConfig: ...
    def to_dict(self) -> dict[str, Any]: ...

def fake_balance_period(expert_num: int, dp_rank: int, dp_size: int, ep_size: int) -> list[int]: ...
