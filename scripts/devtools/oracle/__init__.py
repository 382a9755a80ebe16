"""Comparing driftgate with `noulxp`, the NoulXP standard's own runtime."""
