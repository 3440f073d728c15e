"""For maintainers: the checkout's environment, the updater of llama.cpp, and the sweeps behind the docs' tables."""
