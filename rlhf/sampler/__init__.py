"""From requests to sampled tokens: a scheduler, a KV cache and a model runner."""
