"""What every process does. Only workers go further, since vLLM's layers probe the GPU as they are imported."""

import logging
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from rtp_llm_mori.config import MoeConfig
from rtp_llm_mori.hosts.common.hooks import Function, find, wrap
from rtp_llm_mori.hosts.common.switch import variables_for
from rtp_llm_mori.utils.versions import require


def arm(options: MoeConfig) -> None:
    require("vllm", "0.26", "the vLLM plugin")
    logging.getLogger("rtp_llm_mori").parent = logging.getLogger("vllm")  # the only logger that it sets up
    # vLLM keys its compile cache by this table, and copies the variables that it names to Ray's workers.
    variables = variables_for(options) | {"RTP_LLM_MORI_VERSION": version("rtp-llm-mori")}
    find("vllm.envs", "environment_variables").update({name: partial(str, text) for name, text in variables.items()})

    @cache
    def plugin() -> Any:
        from rtp_llm_mori.hosts.vllm.plugin import Plugin

        return Plugin(options)

    def init_device(stock: Function, wrapper: Any) -> None:
        stock(wrapper)
        plugin().serve(wrapper.worker)

    wrap("vllm.v1.worker.worker_base.WorkerWrapperBase", "init_device", init_device)
