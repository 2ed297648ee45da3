"""Arrays in, arrays out, with no I/O."""
