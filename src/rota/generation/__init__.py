"""KV-cached generation with continuous batching."""
