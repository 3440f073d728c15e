"""An export in use: loading it into GenAI, how fast it runs, and how much memory it takes."""
