"""Planting faults in models."""
