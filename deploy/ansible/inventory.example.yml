# Paths are on the controller, and relative to the folder that ansible-playbook runs in.
---
all:
  vars:
    driftgate_bundle: dist/driftgate-0.2.0-linux-x86_64.tar.gz
    driftgate_config: driftgate.toml
  children:
    cpu_servers:
      vars:
        driftgate_class: cpu
      hosts:
        cpu-1.example.com:
        cpu-2.example.com:
    gpu_servers:
      vars:
        driftgate_bundle: dist/driftgate-0.2.0-linux-x86_64-cuda12.tar.gz
        driftgate_class: a40
      hosts:
        gpu-1.example.com:
