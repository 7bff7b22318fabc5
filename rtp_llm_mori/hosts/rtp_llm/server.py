"""RTP-LLM's server with the plugin waiting in every worker. The launcher runs this with `python -m`.

A spawned process runs its parent's main module again, up to the main guard, and that is what arms it.
"""

from types import ModuleType

import wrapt

from rtp_llm_mori.hosts.rtp_llm import BACKEND


@wrapt.when_imported(BACKEND)
def _attach(backend: ModuleType) -> None:
    """Only ranks import this module, and only once they have selected their GPU."""
    from rtp_llm_mori.hosts.rtp_llm.plugin import Plugin

    Plugin().attach(backend)


if __name__ == "__main__":
    from rtp_llm.start_server import main

    main()
