"""Readers of prompt files. Each yields a record's fields, and where it stands in its file."""
