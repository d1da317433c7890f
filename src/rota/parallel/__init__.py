"""Devices and ranks. The only package that imports fairscale or torch.distributed."""
