# Copy to .github/workflows/. The baseline and the candidate run in one job, so that they share a machine.
name: performance
on: pull_request

permissions:
  contents: read
  pull-requests: write

# An older commit's run must not finish last, and overwrite the comment.
concurrency:
  group: performance-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Install your server
        run: pip install -r requirements.txt
      - uses: OWNER/batchlens@main  # Name the repository that you get batchlens from, and pin a tag or a commit.
        with:
          config: bench.toml
          out: gate
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: gate
          path: gate
