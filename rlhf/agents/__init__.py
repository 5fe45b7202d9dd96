"""OpenAI's chat completions API, through which a user's agent calls the policy."""
