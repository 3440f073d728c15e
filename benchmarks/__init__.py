"""Measurements of gguf2ir beside its peers. docs/performance.md gives the method and the figures."""
