"""The backend of `torch.compile`, which torch finds by its entry point. Start at `backend.py`."""
