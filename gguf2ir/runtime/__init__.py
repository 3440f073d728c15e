"""An export in use: how it is loaded into GenAI, a chat with it, how fast it runs, and how much memory it takes."""
