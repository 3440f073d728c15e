"""Gets a wheel of llama-cpp-python that runs on this machine, with only Python. docs/install.md describes how."""
