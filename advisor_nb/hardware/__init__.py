"""Measured CPU roofs, and descriptions of offload devices."""
