name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for the Python stack
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: rustup toolchain install 1.95.0 --component rustfmt,clippy && rustup default 1.95.0
      - run: .ci/run

  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-22.04, name: linux-x86_64 }
          - { os: ubuntu-22.04-arm, name: linux-aarch64 }
          - { os: macos-14, name: macos-aarch64 }
          - { os: windows-2022, name: windows-x86_64 }
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - name: Keep the licences' links
        run: git config --global core.symlinks true
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup toolchain install 1.95.0 --profile minimal && rustup default 1.95.0
      - name: Build the command
        run: |
          cargo install --locked --path crates/cli --root staged
          cp LICENSE-* staged/bin
          for shell in bash zsh fish powershell; do staged/bin/tightfit completions $shell > staged/bin/completions.$shell; done
      - name: Build the wheel
        uses: PyO3/maturin-action@v1
        with:
          args: --release --locked --manifest-path crates/python/Cargo.toml --out dist
          manylinux: "2_28"
      - name: Train with each
        run: |
          pip install dist/*.whl
          staged/bin/tightfit train fixtures/llama --data fixtures/chats.jsonl --method qlora --out out/binary
          tightfit train fixtures/llama --data fixtures/chats.jsonl --method qlora --out out/wheel
          mkdir -p upload && cp dist/*.whl upload
          tar -czf upload/tightfit-${{ matrix.name }}.tar.gz -C staged/bin .
      - uses: actions/upload-artifact@v4
        with:
          name: tightfit-${{ matrix.name }}
          path: upload
