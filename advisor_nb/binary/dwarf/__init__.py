"""Unwind rules, source lines and inline chains. Each unit of a file is parsed only when it is needed."""
