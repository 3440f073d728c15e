# A tag such as v0.2.0 publishes a release. Started by hand, this only builds and tries the wheels.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      matrix:
        system: [linux, windows]
    runs-on: ubuntu-latest # zig compiles for both.
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m examples.llama_wheel dist --portable ${{ matrix.system }}
      - run: python -m pip wheel --no-deps --wheel-dir dist .
        if: matrix.system == 'linux'
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.system }}
          path: dist/*.whl

  try:
    needs: build
    strategy:
      matrix:
        os: [ubuntu-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/download-artifact@v8
        with:
          path: dist
          merge-multiple: true
      - name: Install only wheels, export a model and ask it a question
        run: |
          wheels=(dist/gguf2ir-*.whl)
          python -m pip install --only-binary :all: --find-links dist "${wheels[0]}[examples]"
          python -m examples.sample_model Q8_0 sample.gguf
          gguf2ir export sample.gguf out
          gguf2ir chat out --prompt "What is the capital of France?" | tee answer
          grep -q Paris answer

  publish:
    needs: try
    if: github.event_name == 'push'
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          merge-multiple: true
      - name: Publish the wheels, with the lines that install them
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          ours=gguf2ir-${GITHUB_REF_NAME#v}-py3-none-any.whl
          [[ -f $ours ]] || { echo "The tag is not the version in gguf2ir/version.py." >&2; exit 1; }
          files=$GITHUB_SERVER_URL/$GH_REPO/releases/download/$GITHUB_REF_NAME
          notes() {
            printf '## %s\n\nEither line installs gguf2ir:\n\n' "$1"
            printf '    pip install %s %s\n' "$files/$ours" "$files/$2"
            printf '    uv tool install %s --with %s\n\n' "$files/$ours" "$files/$2"
          }
          { notes Windows llama*win_amd64.whl; notes Linux llama*manylinux*.whl; } >notes.md
          gh release create "$GITHUB_REF_NAME" ./*.whl --verify-tag --notes-file notes.md
