"""The result Dataset: its schema, its accessor and its files."""
