"""From a bare Python to an answer: install gguf2ir, make a sample GGUF, export it to out/, and ask it a question.

python -m examples.quickstart [OPTIONS OF `gguf2ir export`]
"""

import sys

from tools.environment import python_with, run

SAMPLE = "SmolLM2-135M-Instruct-Q8_0.gguf"
QUESTION = "What is the capital of France?"


def main() -> None:
    python = python_with("examples")

    def step(module: str, *arguments: str) -> None:
        print("\n$ python -m", module, *(f'"{each}"' if " " in each else each for each in arguments), flush=True)
        run(python, "-m", module, *arguments)

    step("examples.sample_model", "Q8_0", SAMPLE)
    step("gguf2ir", "export", SAMPLE, "out", "--overwrite", *sys.argv[1:])
    step("gguf2ir", "chat", "out", "--prompt", QUESTION)


if __name__ == "__main__":
    main()
