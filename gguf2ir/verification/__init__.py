"""Compare an exported folder with llama.cpp on its source. docs/verification.md explains the method.

`quick` lists the checks that end every export, `full` those of `gguf2ir verify`, and `driver` runs either list. A check
takes `passages` through the export (`runners`) and through llama.cpp (`reference`), and compares the two (`metrics`).

Nothing is imported here, so that the worker process starts quickly.
"""
