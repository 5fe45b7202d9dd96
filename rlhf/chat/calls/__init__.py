"""Read the reasoning and the tool calls in a turn that a model wrote."""
