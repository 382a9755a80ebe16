"""Training the example packages."""
