"""Images as data: files, their marks in a text, their token ids, and a model's processor."""
