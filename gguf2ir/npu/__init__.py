"""GenAI's NPU pipeline: the properties that load an export there, a check that it does, and compiling ahead."""
