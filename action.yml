name: normaudit
description: Finds normalization, activation and initialization faults in PyTorch models.
inputs:
  targets:
    description: What to scan, one target a line. By default, what the configuration names, or the whole repository.
    default: ""
  fail-on:
    description: The least severity that fails the job (note, warning or error). By default, the configured one.
    default: ""
  baseline:
    description: A baseline file.
    default: ""
  sarif:
    description: Also write SARIF to this file.
    default: ""
runs:
  using: composite
  steps:
    - name: Install normaudit beside the project's packages
      shell: bash
      run: python -m pip install --quiet "$GITHUB_ACTION_PATH"
    - name: Scan
      shell: bash
      env:
        TARGETS: ${{ inputs.targets }}
        FAIL_ON: ${{ inputs.fail-on }}
        BASELINE: ${{ inputs.baseline }}
        SARIF: ${{ inputs.sarif }}
      run: |
        arguments=(scan)
        while IFS= read -r target; do
          if [ -n "$target" ]; then arguments+=("$target"); fi
        done <<< "$TARGETS"
        if [ -n "$FAIL_ON" ]; then arguments+=(--fail-on "$FAIL_ON"); fi
        if [ -n "$BASELINE" ]; then arguments+=(--baseline "$BASELINE"); fi
        # The second scan comes from the cache, and gives the exit status.
        if [ -n "$SARIF" ]; then normaudit "${arguments[@]}" --format sarif --output "$SARIF" || true; fi
        normaudit "${arguments[@]}" --format github
