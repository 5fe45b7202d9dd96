"""Conversations as token ids: chat templates, turns, and the seams between turns."""
