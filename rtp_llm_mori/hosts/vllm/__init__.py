"""vLLM as a host. It calls `register` in each of its processes."""

from rtp_llm_mori.hosts.common.switch import options_if_asked_for


def register() -> None:
    if (options := options_if_asked_for()) is not None:
        from rtp_llm_mori.hosts.vllm.arming import arm

        arm(options)
