"""End-to-end checks of a built driftgate."""
