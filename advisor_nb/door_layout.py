"""The one mapping that a profiled process holds for the collector, as offsets from its start.

A notebook's kernel maps it and calls into it without importing the rest of the engine, so this module
imports nothing.
"""

BEGIN = 0
"""A function that a process calls to have collection start."""
END = 16
"""A function that ends collection, and restores the process's code whether or not the collector lives."""
CODE_SIZE = 0x10000
"""The code is read-only, and what follows is writable."""
SLOTS_USED = CODE_SIZE
"""How many counters earlier collectors gave out, which their leftover code may still write."""
SCRATCH = CODE_SIZE + 64
PATCHED_RANGES = CODE_SIZE + 0x1000
DISPATCH_TABLE = 0x40000
DISPATCH_TABLE_SIZE = 8 * 0x10000
SIZE = DISPATCH_TABLE + DISPATCH_TABLE_SIZE
