"""Bytes in, facts out: functions, blocks, loops, costs and source lines."""
