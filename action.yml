name: driftgate
description: Replay a model's recorded answers on this runner, and fail if they moved
inputs:
  bundle:
    description: The URL or path of a driftgate bundle (.tar.gz)
    required: true
  sha256:
    description: The bundle's SHA-256, verified before it is unpacked
    default: ""
  config:
    description: The file of gates. With no package, driftgate.toml
    default: ""
  host:
    description: The class of host in that file whose settings apply
    default: ""
  package:
    description: A model, or a folder of models, to check with no file of gates
    default: ""
  device:
    description: The value of --device. If empty, the gate's, or else cpu
    default: ""
  precision:
    description: The value of --precision. If empty, the gate's, or else fast
    default: ""
  args:
    description: More arguments for `driftgate check`. Quotes group words; nothing is expanded
    default: ""
outputs:
  exit-code:
    description: 0 passed, 1 the answers differ, 2 wrong usage, 3 not as asked, 4 invalid input, 5 could not run
    value: ${{ steps.check.outputs.exit-code }}
  report:
    description: The path of the JSON report (a folder, for several gates, packages or cards), or empty if there is none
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
        INPUT_CONFIG: ${{ inputs.config }}
        INPUT_HOST: ${{ inputs.host }}
        INPUT_PACKAGE: ${{ inputs.package }}
        INPUT_DEVICE: ${{ inputs.device }}
        INPUT_PRECISION: ${{ inputs.precision }}
        INPUT_ARGS: ${{ inputs.args }}
