"""A language model that grades responses by a rubric."""
