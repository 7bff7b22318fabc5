"""SGLang as a host. It calls `register` in each of its processes."""

from rtp_llm_mori.hosts.common.switch import options_if_asked_for


def register() -> None:
    try:
        if (options := options_if_asked_for()) is not None:
            from rtp_llm_mori.hosts.sglang.plugin import Plugin

            Plugin(options).attach()
    except Exception as error:  # SGLang would log it, and serve on without the plugin
        raise SystemExit(f"rtp_llm_mori was asked for and could not start: {error}") from error
