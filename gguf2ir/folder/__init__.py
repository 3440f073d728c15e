"""The exported folder: its manifest, its config.json, and how it comes to appear whole or not at all."""
