"""The typed graph: its ops, its text form and the passes that tidy it. NumPy only."""
