"""An OpenAI-compatible server. Each rank batches its own requests, and all ranks share the experts."""
