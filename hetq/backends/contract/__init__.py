"""What hetq needs to know of a backend. Start at `backend.py`; the rest is optional."""
