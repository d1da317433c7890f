"""Whole runs, put together from the phases."""
