name: batchlens gate
description: Judge whether a change made an inference server slower, and keep one comment about it on the pull request.

inputs:
  config:
    description: The TOML file of the gate's targets and flags.
    required: true
  out:
    description: A new or empty folder for the results.
    default: gate
  name:
    description: Gates with different names keep separate comments. The default is the config's path.
    default: ""
  token:
    description: The token for the comment, which needs pull-requests write. An empty one posts nothing.
    default: ${{ github.token }}
  extras:
    description: Any of grpc, hub and otlp, separated by commas.
    default: ""
  python:
    description: Python 3.11 or later. batchlens gets an environment of its own, so the server's packages stay as they are.
    default: python3

outputs:
  exit-code:
    description: 0 for a pass, 1 for a fail, 2 for bad input, 3 if inconclusive and 4 if invalid.
    value: ${{ steps.gate.outputs.exit-code }}

# Inputs reach the scripts only as variables, so that none can be read as a command.
runs:
  using: composite
  steps:
    - name: Install the light build
      shell: bash
      env:
        BATCHLENS_PYTHON: ${{ inputs.python }}
        BATCHLENS_EXTRAS: ${{ inputs.extras }}
      run: |
        if ! "$BATCHLENS_PYTHON" -I -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
          echo "::error::batchlens needs Python 3.11 or later. Add actions/setup-python, or set the input python."
          exit 2
        fi
        home="$RUNNER_TEMP/batchlens"
        "$BATCHLENS_PYTHON" -P -m venv "$home"
        # The light build takes an older, smaller pyarrow than the one that is pinned.
        grep -v '^pyarrow==' "$GITHUB_ACTION_PATH/constraints.txt" > "$home/pins.txt"
        "$home/bin/python" -P -m pip install --quiet --no-compile --constraint "$home/pins.txt" \
          "$GITHUB_ACTION_PATH/light${BATCHLENS_EXTRAS:+[$BATCHLENS_EXTRAS]}"
    - name: Gate
      id: gate
      shell: bash
      env:
        BATCHLENS_CONFIG: ${{ inputs.config }}
        BATCHLENS_OUT: ${{ inputs.out }}
      run: |
        code=0
        "$RUNNER_TEMP/batchlens/bin/bench" gate --config="$BATCHLENS_CONFIG" --out="$BATCHLENS_OUT" || code=$?
        echo "exit-code=$code" >> "$GITHUB_OUTPUT"
    - name: Comment, and end with the gate's exit code
      shell: bash
      env:
        BATCHLENS_EXIT_CODE: ${{ steps.gate.outputs.exit-code }}
        BATCHLENS_NAME: ${{ inputs.name || inputs.config }}
        BATCHLENS_OUT: ${{ inputs.out }}
        BATCHLENS_TOKEN: ${{ inputs.token }}
      run: |
        "$RUNNER_TEMP/batchlens/bin/python" -P -m harness.runner.github ||
          echo "::warning::The comment was not posted. The job's summary has the same text."
        exit "$BATCHLENS_EXIT_CODE"
