"""What is spelled differently in an export for the NPU."""
