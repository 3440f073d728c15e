"""Examples, and the sample model that they share with the notebooks and benchmarks."""
