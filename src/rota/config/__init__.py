"""Validated, frozen settings. Nothing here imports torch."""
