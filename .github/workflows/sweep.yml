name: sweep

on:
  schedule:
    - cron: "23 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sweep:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/engines
      # Each run has a number of its own, and a rerun keeps it.
      - run: >
          cargo xtask sweep --python target/engines/bin/python --jobs 4
          --seed ${{ github.run_id }} --cases 400 --shard ${{ matrix.shard }}/2
