"""All that depends on the instruction set."""
