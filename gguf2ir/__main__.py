"""The command's entry point. It imports nothing before it can answer Ctrl-C."""

import sys


def main() -> None:
    try:
        from gguf2ir import cli
        from gguf2ir.system.code_page import use_utf8_in_libraries

        use_utf8_in_libraries()
        cli.main(prog_name="gguf2ir")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
