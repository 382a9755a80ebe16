name: driftgate
description: Run a model's recorded requests on this runner, and fail if its answers drifted from the reference
inputs:
  bundle:
    description: The URL or path of a driftgate bundle (.tar.gz)
    required: true
  sha256:
    description: The bundle's SHA-256, which is verified before the bundle is unpacked
    default: ""
  config:
    description: The config file that defines the gates. Defaults to driftgate.toml unless package is set
    default: ""
  host:
    description: The host class to use from the config file
    default: ""
  package:
    description: A model, or a folder of models, to check without a config file
    default: ""
  device:
    description: The value of --device. Defaults to the gate's setting, or else cpu
    default: ""
  precision:
    description: The value of --precision. Defaults to the gate's setting, or else fast
    default: ""
  args:
    description: Extra arguments for `driftgate check`. Quotes group words, and there is no shell expansion
    default: ""
outputs:
  exit-code:
    description: 0 passed, 1 the answers differ, 2 usage error, 3 did not run as requested, 4 invalid input, 5 could not run
    value: ${{ steps.check.outputs.exit-code }}
  report:
    description: The path of the JSON report (a folder if there are several gates, models or GPUs), or empty if there is none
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
