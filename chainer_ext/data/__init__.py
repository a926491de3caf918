"""Datasets and batches. Nothing here knows of iterators or workers."""
