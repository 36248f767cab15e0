name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.x
            3.11
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0  # for a network with only loopback
      - run: .ci/run

  suites:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    outputs:
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v4
      - id: list
        run: echo "names=$(ls tests/interop/*/requirements.txt | cut -d/ -f3 | jq -Rnc '[inputs]')" >> "$GITHUB_OUTPUT"

  weekly:
    needs: suites
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        suite: ${{ fromJSON(needs.suites.outputs.names) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/interop "$SUITE"
        env:
          SUITE: ${{ matrix.suite }}

  real-server:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.x"
      - name: Start GraphJin
        run: >
          docker run -d --name graphjin -p 127.0.0.1:8090:8090 --tmpfs /tmp:size=1g
          -e GJ_ENV_POOL=4 -e GJ_ENV_STEP=true -e GJ_ENV_EXTERNAL=true dosco/graphjin:env-latest
      - run: python -m graphjin_env doctor --env http://127.0.0.1:8090 --wait 120
      - run: .ci/test tests/test_contract.py
        env:
          GRAPHJIN_CONTRACT_URL: http://127.0.0.1:8090
      - if: failure()
        run: docker logs graphjin
