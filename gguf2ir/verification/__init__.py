"""Compare an exported folder with llama.cpp on its source. docs/verification.md explains the method.

`quick` is the check that ends every export, and `full` is `gguf2ir verify`. Both take `passages` through the export
(`runners`) and through llama.cpp (`reference`), and compare the two (`metrics`). Another kind of input needs a place in
each of those four; another check is one more line in `FullCheck.result` and in `quick_check`.

Nothing is imported here, so that the worker process starts quickly.
"""
