"""Every operation that has a fast form. `backend.py` defines them, and `choose.py` picks a backend.

docs/architecture.md lists the implementations, and says how to add one.
"""
