# One host's part of check-fleet.yml, in the new folder `work.path`.
---
- name: Copy the bundle
  ansible.builtin.copy:
    src: "{{ bundle_file }}"
    dest: "{{ work.path }}/bundle.tar.gz"
    mode: "0600"

- name: Hash the copy
  ansible.builtin.stat:
    path: "{{ work.path }}/bundle.tar.gz"
    checksum_algorithm: sha256
  register: copied_bundle

- name: Verify the bundle's checksum
  ansible.builtin.assert:
    that: copied_bundle.stat.checksum == bundle_sha256 | lower
    fail_msg: "The bundle's SHA-256 is {{ copied_bundle.stat.checksum }}, not {{ bundle_sha256 }}."
    quiet: true

- name: Unpack the bundle
  ansible.builtin.unarchive:
    src: "{{ work.path }}/bundle.tar.gz"
    remote_src: true
    dest: "{{ work.path }}"
    extra_opts: [--strip-components=1, --no-same-owner]

- name: Copy the package
  ansible.builtin.copy:
    src: "{{ package_folder }}/"
    dest: "{{ work.path }}/{{ host_package }}/"
    mode: "0600"
    directory_mode: "0700"

- name: Copy the reference
  ansible.builtin.copy:
    src: "{{ driftgate_reference | expanduser | realpath }}"
    dest: "{{ work.path }}/reference/"
    mode: "0600"
    directory_mode: "0700"
  when: driftgate_reference is defined

- name: Check the package
  ansible.builtin.command:
    argv: "{{ check_command + variant_arguments + reference_arguments + policy_arguments + driftgate_args | default([]) }}"
    chdir: "{{ work.path }}"
  vars:
    check_command:
      - "{{ work.path }}/driftgate"
      - check
      - "{{ host_package }}"
      - --report=run.json
      - --label={{ inventory_hostname }}
      - --device={{ driftgate_device | default('cpu') }}
      - --precision={{ driftgate_precision | default('fast') }}
    variant_arguments: "{{ ['--cpu-variant', driftgate_cpu_variant] if driftgate_cpu_variant is defined else [] }}"
    reference_arguments: >-
      {{ ['--reference', 'reference/' ~ driftgate_reference | expanduser | realpath | basename]
         if driftgate_reference is defined else [] }}
  register: host_check
  changed_when: false
  # With these codes driftgate has written its run, and the report says why it failed.
  failed_when: host_check.rc not in [0, 1, 3, 4, 5]

- name: Collect the run
  ansible.builtin.fetch:
    src: "{{ work.path }}/run.json"
    dest: "{{ runs_folder }}/{{ inventory_hostname }}.json"
    flat: true
