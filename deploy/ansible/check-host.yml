# The tasks that check-fleet.yml runs on each host, in the new folder `work.path`.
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

- name: Copy the config file, the models and the references
  when: driftgate_config is defined
  vars:
    folder: "{{ config_file | dirname }}"
    usual: "{{ ['models', 'references'] | map('regex_replace', '^', folder ~ '/') | select('exists') | map('basename') }}"
    paths: "{{ [config_file | basename] + driftgate_files | default(usual) | list }}"
  block:
    - name: Create the folders
      ansible.builtin.file:
        path: "{{ work.path }}/gates/{{ item }}"
        state: directory
        mode: "0700"
      loop: "{{ paths | map('dirname') | unique | list }}"

    - name: Copy each file or folder
      ansible.builtin.copy:
        src: "{{ folder }}/{{ item }}{{ '/' if (folder ~ '/' ~ item) is directory else '' }}"
        dest: "{{ work.path }}/gates/{{ item }}"
        mode: "0600"
        directory_mode: "0700"
      loop: "{{ paths }}"

- name: Copy the model
  ansible.builtin.copy:
    src: "{{ package_folder }}/"
    dest: "{{ work.path }}/{{ host_package }}/"
    mode: "0600"
    directory_mode: "0700"
  when: driftgate_package is defined

- name: Copy the reference, and its arrays if it has any
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: "{{ work.path }}/reference/"
    mode: "0600"
    directory_mode: "0700"
  vars:
    file: "{{ driftgate_reference | default('') | expanduser | realpath }}"
  loop: "{{ [file] + ([file ~ '.arrays'] | select('exists') | list) }}"
  when: driftgate_reference is defined

- name: Create the folder for runs
  ansible.builtin.file:
    path: "{{ work.path }}/runs"
    state: directory
    mode: "0700"

- name: Run the check
  ansible.builtin.command:
    argv: "{{ check_command + optional_arguments | select | list + policy_arguments + driftgate_args | default([]) }}"
    chdir: "{{ work.path }}"
  vars:
    check_command:
      - "{{ work.path }}/driftgate"
      - check
      - "{{ '--config=gates/' ~ config_file | basename if driftgate_config is defined else host_package }}"
      - --report={{ 'runs' if driftgate_config is defined else 'runs/run.json' }}
      - --label={{ inventory_hostname }}
    optional_arguments:
      - "{{ '--host=' ~ driftgate_class if driftgate_class is defined else '' }}"
      - "{{ '--device=' ~ driftgate_device if driftgate_device is defined else '' }}"
      - "{{ '--precision=' ~ driftgate_precision if driftgate_precision is defined else '' }}"
      - "{{ '--cpu-variant=' ~ driftgate_cpu_variant if driftgate_cpu_variant is defined else '' }}"
      - >-
        {{ '--reference=reference/' ~ driftgate_reference | expanduser | realpath | basename
           if driftgate_reference is defined else '' }}
  register: host_check
  changed_when: false
  # With these exit codes, driftgate has written its run, and the report says why it failed.
  failed_when: host_check.rc not in [0, 1, 3, 4, 5]

- name: List the runs
  ansible.builtin.find:
    paths: "{{ work.path }}/runs"
    recurse: true
  register: host_runs

- name: Collect the runs
  ansible.builtin.fetch:
    src: "{{ item }}"
    dest: "{{ runs_folder }}/{{ inventory_hostname }}/{{ item | relpath(work.path ~ '/runs') }}"
    flat: true
  loop: "{{ host_runs.files | default([]) | map(attribute='path') | list }}"
