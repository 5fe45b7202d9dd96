"""Images inside a model: their features, their positions, and attention among their tokens."""
