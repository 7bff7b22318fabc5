"""RTP-LLM as a host, unpatched on disk. `server` is where a process enters."""

BACKEND = "rtp_llm.server.backend_manager"  # the module that the plugin attaches to
