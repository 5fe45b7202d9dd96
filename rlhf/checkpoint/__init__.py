"""Save and resume runs, and export models in Hugging Face format."""
