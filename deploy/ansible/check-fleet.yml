# Checks the gates of a driftgate.toml, or a single model, on every host in the inventory, and writes one drift report
# on the controller. docs/fleets.md lists the variables.
---
- name: Reject an empty inventory, which Ansible would count as a success
  hosts: localhost
  gather_facts: false
  tasks:
    - name: Require at least one host
      ansible.builtin.assert:
        that: groups['all'] | length > 0
        fail_msg: The inventory has no hosts. Check the path given to -i.
        quiet: true

# The report is written in this play, because --limit would skip a later play on localhost.
# No host may drop out before then, so failures are rescued and lost connections are ignored until the verdict.
- name: Check the fleet
  hosts: all
  strategy: linear
  gather_facts: false
  ignore_unreachable: true
  vars:
    # Play variables override the inventory, so the values with defaults use different names.
    bundle_file: "{{ driftgate_bundle | expanduser | realpath }}"
    bundle_sha256: >-
      {{ driftgate_bundle_sha256 if driftgate_bundle_sha256 is defined
         else lookup('ansible.builtin.file', (driftgate_bundle | expanduser | dirname | realpath)
                                             ~ '/' ~ (driftgate_bundle | basename) ~ '.sha256').split() | first }}
    config_file: "{{ driftgate_config | expanduser | realpath }}"
    package_folder: "{{ driftgate_package | expanduser | realpath }}"
    host_package: package/{{ package_folder | basename }}
    output_folder: "{{ driftgate_output | default('drift-report') | expanduser | realpath }}"
    runs_folder: "{{ output_folder }}/collected-runs"
    controller_binary: >-
      {{ driftgate_controller_binary | expanduser | realpath if driftgate_controller_binary is defined else 'driftgate' }}
    policy_arguments: "{{ driftgate_policy_args | default([]) }}"
    play_hostvars: "{{ ansible_play_hosts_all | map('extract', hostvars) | list }}"
  tasks:
    - name: Prepare the controller # noqa: run-once[task]
      delegate_to: localhost
      run_once: true
      become: false
      block:
        - name: Remove the runs and reports of the previous play
          ansible.builtin.file:
            path: "{{ output_folder }}/{{ item }}"
            state: absent
          loop: [collected-runs, drift.html, drift.md, drift.xml, drift.json]

        - name: Require one config file or one model, and one policy, for the whole play
          ansible.builtin.assert:
            that:
              - not ansible_check_mode
              - (driftgate_config is defined) != (driftgate_package is defined)
              - driftgate_config is undefined or config_file is file
              - driftgate_package is undefined or package_folder is directory
              - play_hostvars | map(attribute='driftgate_config', default='') | unique | length == 1
              - play_hostvars | map(attribute='driftgate_package', default='') | unique | length == 1
              - play_hostvars | map(attribute='driftgate_policy_args', default=[]) | map('string') | unique | length == 1
            fail_msg: >-
              Give every host the same driftgate_config (a file) or driftgate_package (a folder), and the same
              driftgate_policy_args. Do not use --check, which would measure nothing.
            quiet: true

        - name: Require driftgate on the controller
          ansible.builtin.command:
            argv: ["{{ controller_binary }}", --version]
          changed_when: false

        - name: Create the folder for runs
          ansible.builtin.file:
            path: "{{ runs_folder }}"
            state: directory
            mode: "0755"

        - name: List the expected hosts and their classes
          ansible.builtin.copy:
            content: |
              {% for host in ansible_play_hosts_all %}
              {{ host }}{{ ' = ' ~ hostvars[host].driftgate_class if 'driftgate_class' in hostvars[host] else '' }}
              {% endfor %}
            dest: "{{ output_folder }}/expected-hosts.txt"
            mode: "0644"

    - name: Check each host
      block:
        - name: Create a new folder, so that nothing is left over from an earlier play
          ansible.builtin.tempfile:
            state: directory
            path: "{{ driftgate_work_dir | default('/var/tmp') }}"
            prefix: driftgate.
          register: work

        - name: Run the gate
          ansible.builtin.import_tasks: check-host.yml
          when: work.path is defined
      rescue:
        - name: Continue to the report, where this host gets a failing row
          ansible.builtin.debug:
            msg: "No run from {{ inventory_hostname }}: {{ ansible_failed_result.msg | default('see above') }}"
      always:
        - name: Remove the folder
          ansible.builtin.file:
            path: "{{ work.path }}"
            state: absent
          when: work.path is defined
          failed_when: false

    - name: Report on the fleet # noqa: run-once[task]
      delegate_to: localhost
      run_once: true
      become: false
      vars:
        host_references: "{{ play_hostvars | map(attribute='driftgate_reference', default='') | unique | list }}"
        shared_reference: "{{ host_references[0] if host_references | length == 1 else '' }}"
        report_reference: "{{ driftgate_report_reference | default(shared_reference) or driftgate_package }}"
      block:
        - name: Write the drift report
          ansible.builtin.command:
            argv: "{{ diff_command + policy_arguments }}"
          vars:
            diff_command:
              - "{{ controller_binary }}"
              - diff
              - "{{ '--config=' ~ config_file if driftgate_config is defined else report_reference | expanduser | realpath }}"
              - "{{ runs_folder }}"
              - --keep-failures
              - --expect-hosts={{ output_folder }}/expected-hosts.txt
              - --max-age={{ driftgate_max_age | default('6h') }}
              - --html={{ output_folder }}/drift.html
              - --markdown={{ output_folder }}/drift.md
              - --junit={{ output_folder }}/drift.xml
              - --report={{ output_folder }}/drift.json
          register: fleet_diff
          changed_when: true
          failed_when: false

        - name: Show the report
          ansible.builtin.debug:
            msg: "{{ fleet_diff.stdout_lines + fleet_diff.stderr_lines }}"

    # A host's own reference or arguments can be stricter than the diff.
    - name: Fail unless each host's own check passed
      ansible.builtin.assert:
        that: host_check.rc | default(none) == 0
        fail_msg: "{{ host_check.stdout_lines | default(['The check did not finish.']) }}"
        quiet: true

    - name: Fail unless the diff passed
      ansible.builtin.assert:
        that: fleet_diff.rc == 0
        fail_msg: "driftgate diff exited with {{ fleet_diff.rc }}: see {{ output_folder }}/drift.html"
        quiet: true
