"""Planting faults in models. To add a fault, write one decorated function in `catalog/`."""
