"""Requantization that knows what the weights are multiplied with: `--quality good` and `best`, and `--max-size`."""
