"""The backend of a CPU: torch and oneDNN."""
