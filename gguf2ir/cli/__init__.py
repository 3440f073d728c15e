def main() -> None:
    raise SystemExit("The command has not been wired yet.")
