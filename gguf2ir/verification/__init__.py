"""Compare an exported folder with llama.cpp on its source. docs/verification.md explains the method.

Nothing is imported here: the worker process needs only a few of these modules, and its start counts.
"""
