name: pull-request
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      # The upgrade test builds the last release from the history.
      - uses: actions/checkout@v5
        with: {fetch-depth: 0}
      - run: rustup default 1.100
      - uses: actions/cache@v4
        with:
          path: ~/.cache/cardinal
          key: ${{ hashFiles('Cargo.lock', 'scripts/install-tools', 'scripts/earlier-release') }}
      - run: .ci/run
