"""From requests to text, many at a time: scheduling, the KV cache and speculative decoding."""
