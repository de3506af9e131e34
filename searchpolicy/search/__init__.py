"""Search policies: what to measure next."""
