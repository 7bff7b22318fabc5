"""Agreement between ranks, timeouts and failure."""
