"""The command's entry point. It imports next to nothing before it can answer Ctrl-C."""

import sys

from gguf2ir import late
from gguf2ir.system.code_page import use_utf8_in_libraries


def main() -> None:
    try:
        use_utf8_in_libraries()
        late.cli.main(prog_name="gguf2ir")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
