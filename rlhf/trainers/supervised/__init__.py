"""The methods that train on fixed data."""
