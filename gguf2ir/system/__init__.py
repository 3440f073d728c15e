"""The machine and its processes. Nothing here knows about models."""
