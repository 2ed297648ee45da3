"""Roofline and offload analysis of notebook cells and programs."""
