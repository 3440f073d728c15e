"""A loaded export that answers requests, for `chat` and `serve`. The model runs in a child process."""
