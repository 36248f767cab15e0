name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.x
      - run: .ci/run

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
