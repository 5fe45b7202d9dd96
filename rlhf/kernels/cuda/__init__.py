"""The backend of a GPU. All modules but `backend` need Triton, so it imports them on first use."""
