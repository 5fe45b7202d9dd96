"""Where a run's numbers go: the console, JSONL files, W&B and TensorBoard."""
