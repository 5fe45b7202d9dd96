"""Use trained models: sample from them, score with them, and compare them."""
