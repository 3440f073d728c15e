"""Export GGUF models to OpenVINO IR."""
