name: driftgate
description: Replay a decision model's recorded answers on this runner, and fail if they moved
inputs:
  bundle:
    description: The URL or path of a driftgate bundle (.tar.gz)
    required: true
  sha256:
    description: The bundle's SHA-256, verified before it is unpacked
    default: ""
  package:
    description: A package's folder, its manifest, or a folder of packages
    required: true
  device:
    description: The value of --device
    default: cpu
  precision:
    description: The value of --precision
    default: fast
  args:
    description: More arguments for `driftgate check`. Quotes group words; nothing is expanded
    default: ""
outputs:
  exit-code:
    description: 0 passed, 1 the answers differ, 2 wrong usage, 3 not as asked, 4 invalid input, 5 could not run
    value: ${{ steps.check.outputs.exit-code }}
  report:
    description: The path of the JSON report (a folder, for several packages or cards), or empty if there is none
    value: ${{ steps.check.outputs.report }}
runs:
  using: composite
  steps:
    - id: check
      shell: bash
      run: '"$GITHUB_ACTION_PATH/deploy/action/check"'
      env:
        INPUT_BUNDLE: ${{ inputs.bundle }}
        INPUT_SHA256: ${{ inputs.sha256 }}
        INPUT_PACKAGE: ${{ inputs.package }}
        INPUT_DEVICE: ${{ inputs.device }}
        INPUT_PRECISION: ${{ inputs.precision }}
        INPUT_ARGS: ${{ inputs.args }}
