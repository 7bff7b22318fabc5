"""A rank of a test server, started inside `run_ranks`."""

import os
import sys
from importlib import import_module
from pathlib import Path

from rtp_llm_mori import MoeConfig
from rtp_llm_mori.hosts.rtp_llm.options import server_environment


def unstarted(scenario, host_flags=(), **options):
    """What a spawned rank has before it loads its models."""
    sys.path.insert(0, str(Path(__file__).parent / "path"))
    os.environ.update(server_environment(MoeConfig.from_env(**{"timeout_s": 30} | options)))
    import_module("rtp_llm_mori.hosts.rtp_llm.server")
    switches = import_module("rtp_llm").parts.switches(list(host_flags), scenario.ranks(0))
    return import_module("rtp_llm.server.backend_manager").BackendManager(scenario, switches)


def started(*args, **options):
    manager = unstarted(*args, **options)
    manager.start()
    return manager
