"""The methods of training. Each is a `step()` that the one loop calls."""
