"""`gguf2ir serve`: OpenAI's and Anthropic's APIs, as translations to and from a generator's jobs and events."""
