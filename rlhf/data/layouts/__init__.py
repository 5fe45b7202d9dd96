"""From rows to prompts and responses, whatever the names of their columns."""
