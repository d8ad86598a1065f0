"""Buffers that store steps and hand out batches."""
