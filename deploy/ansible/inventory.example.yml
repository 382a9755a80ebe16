# Paths are on the controller, and relative to the folder that ansible-playbook runs in.
---
all:
  vars:
    driftgate_bundle: dist/driftgate-0.1.0-linux-x86_64.tar.gz
    driftgate_package: packages/triage-causal
    driftgate_policy_args: [--threshold, "0.9"]
  children:
    cpu_servers:
      hosts:
        cpu-1.example.com:
        cpu-2.example.com:
          driftgate_cpu_variant: haswell
          driftgate_args: [--threads, "4"]
    gpu_servers:
      vars:
        driftgate_bundle: dist/driftgate-0.1.0-linux-x86_64-cuda12.tar.gz
        driftgate_device: cuda
        driftgate_precision: exact
      hosts:
        gpu-1.example.com:
