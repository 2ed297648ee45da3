"""The only code that touches another process."""
