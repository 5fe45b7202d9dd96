"""The methods that train on the policy's own samples."""
