"""An OpenAI-compatible server. Each rank batches its own requests, and all ranks share the experts."""

from rtp_llm_mori.utils.versions import require

require("pydantic", "2.8", "serve")
