"""Options that several commands share."""

import click

device_option = click.option(
    "-d", "--device", metavar="DEVICE", help="CPU (the default), GPU, GPU.1 or NPU. It picks the profile."
)
profile_option = click.option(
    "-p",
    "--profile",
    metavar="NAME|FILE",
    help="How to store the weights: cpu, cpu-fast, gpu, gpu-int8, npu, npu-cw, npu-fp16, or a TOML file.",
)
context_length_option = click.option(
    "--context-length", type=int, metavar="N", help="The context to build for, in tokens. Default: the model's own."
)
max_prompt_option = click.option(
    "--max-prompt", type=int, metavar="N", help="The longest prompt on the NPU, in tokens. Default: 1024."
)
revision_option = click.option("--revision", metavar="REV", help="A branch, tag or commit of a Hub repository.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
