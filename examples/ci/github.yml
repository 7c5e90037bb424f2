# Copy to .github/workflows/. The baseline and the candidate run in one job, so that they share a machine.
name: performance
on: pull_request

permissions:
  contents: read
  pull-requests: write

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Install
        run: pip install -r requirements-bench.txt  # This file lists batchlens and your server.
      - name: Gate  # This step also writes the job summary.
        run: bench gate --config bench.toml --out gate
      - name: Comment  # A pull request from another repository, or from Dependabot, has a token that cannot write.
        if: >-
          !cancelled() && hashFiles('gate/summary.md') != ''
          && github.event.pull_request.head.repo.full_name == github.repository
          && github.actor != 'dependabot[bot]'
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: gh pr comment "$NUMBER" --body-file gate/summary.md
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: gate
          path: gate
