"""Checkpoint formats, translated to and from the names of `model.layout`."""
