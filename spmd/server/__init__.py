"""The OpenAI-compatible HTTP server. It runs on rank 0, in a thread beside the engine's."""
