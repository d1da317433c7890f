"""The steps of a round. Each takes a model that is on its device, and returns records and metrics.

A phase never loads, moves, saves or sends a model. All ranks call it with the same records.
"""
