from gguf2ir.cli import main

main(prog_name="gguf2ir")
