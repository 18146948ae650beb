name: Scheduled

# What can break with no change of ours: new releases, and installs that resolve them afresh.
on:
  schedule:
    - cron: "23 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  colab:
    name: Colab's versions
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # pip clones this checkout
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: bash .ci/colab # with no mricron-data, so that chapter 1 installs MONAI as on Colab
      - uses: actions/upload-artifact@v5
        if: failure()
        with:
          name: colab-notebooks
          path: .venv-colab/executed
          include-hidden-files: true

  installs:
    name: From a wheel and from git
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: bash .ci/installs

  integrations:
    name: nnU-Net, Lightning, MONAI and transformers
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: bash .ci/integrations

  newest:
    name: The newest torch
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: bash .ci/run
        env:
          TORCH: torch
          CONSTRAINTS: ""
          ALL_TESTS: "1"
          TORCHDIET_STRICT_TUNING: "1" # so that we, not a reader, meet a spill on a new Triton
