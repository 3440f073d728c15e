"""What the commands do, each as its stages in order."""
