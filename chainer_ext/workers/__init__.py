"""Worker processes, their supervision and shared memory. Nothing here is public.

A task is a bytes object and a job is what a worker does with one. Neither epochs nor Chainer are
known here.
"""
