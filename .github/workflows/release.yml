# Builds CPU wheels and keeps them as artifacts of the run. It publishes nothing.
# pyproject.toml says how cibuildwheel builds, repairs and tests each wheel.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    name: torch ${{ matrix.torch }}, ${{ matrix.python }}, ${{ matrix.target.platform }}
    runs-on: ${{ matrix.target.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # Every minor version in SUPPORTED_TORCH of setup.py. Each job takes its newest patch release.
        torch: ["2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]
        python: [cp311, cp312, cp313]
        target:
          - { os: ubuntu-24.04, platform: manylinux_x86_64 }
          - { os: ubuntu-24.04-arm, platform: manylinux_aarch64 }
          - { os: macos-15, platform: macosx_arm64 }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install cibuildwheel==4.4.0
      - run: cibuildwheel --only ${{ matrix.python }}-${{ matrix.target.platform }}
        env:
          TORCH_REQUIREMENT: torch==${{ matrix.torch }}.*
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-torch${{ matrix.torch }}-${{ matrix.python }}-${{ matrix.target.platform }}
          path: wheelhouse/*.whl
          if-no-files-found: error
