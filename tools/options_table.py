"""`python -m tools.options_table` rewrites the table of export's options in docs/cli.md."""

import re
from pathlib import Path

from gguf2ir.options import Options, described, flag_of

PAGE = Path(__file__).parents[1] / "docs" / "cli.md"
_TABLE = re.compile(r"(?<=<!-- options -->\n).*?(?=<!-- end -->)", re.DOTALL)


def with_table(page: str) -> str:
    rows = ["| Option | Effect |\n|---|---|\n"]
    for option, about in described(Options):
        flag = flag_of(f"no_{option.name}" if option.default is True else option.name)
        usage = " ".join(filter(None, (flag, about.metavar))).replace("|", r"\|")
        rows.append(f"| `{usage}` | {about.help} |\n")
    return _TABLE.sub(lambda _: "".join(rows), page)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text("utf-8")), "utf-8", newline="\n")
