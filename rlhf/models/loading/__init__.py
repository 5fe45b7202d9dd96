"""Find a model, and read its config, tokenizer, weights and adapter."""
