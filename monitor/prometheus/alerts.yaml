# docs/monitoring.md explains these, and tests/parts/alerts.test.yaml tests them.
groups:
  - name: ranq-scheduler
    rules:
      - alert: RanqSchedulerDown
        expr: up{job="ranq-scheduler"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The scheduler does not answer. Unless it was stopped cleanly, jobs pause after their lease.
      - alert: RanqNoLeader
        expr: max(ranq_scheduler_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Every scheduler stands by. Check that they can reach PostgreSQL.
      - alert: RanqCommitsSlow
        expr: histogram_quantile(0.9, rate(ranq_scheduler_commit_duration_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of the scheduler's commits take over 0.5 s. Check its disk, or PostgreSQL.
      - alert: RanqSchedulerDiskFilling
        expr: |
          ranq_scheduler_disk_free_bytes - ranq_scheduler_disk_reserved_bytes
            < 0.1 * ranq_scheduler_disk_size_bytes
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Under 10% of the scheduler's disk is left for logs and files. Add room, or `ranq rm` old jobs.
      - alert: RanqSchedulerDiskFull
        expr: ranq_scheduler_disk_free_bytes <= ranq_scheduler_disk_reserved_bytes
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The scheduler's disk is down to its reserve, so large logs and files wait. Add room, or `ranq rm` old jobs.
      # A large file is refused long before the disk is full. The metric can be 0 between two tries.
      - alert: RanqJobsWaitForDisk
        expr: max_over_time(ranq_jobs_waiting_for_disk[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Jobs' logs or files do not fit on the scheduler's disk. Add room, or `ranq rm` old jobs.

  - name: ranq
    rules:
      # Planned work pages nobody. An agent's word counts only while no scheduler answers.
      - record: node:ranq_excused
        expr: |
          (max by (node) (ranq_node_drained) or max by (node) (ranq_agent_drained)) == 1
            or max by (node) (ranq_node_state{state="off"}) == 1
      # A node that does not come back from a reboot is drained, so only this tells of it.
      - alert: RanqRolloutStopped
        expr: ranq_rollout_stopped == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.kind }} in pool {{ $labels.pool }} has stopped at a node's failure; see `ranq pool show {{ $labels.pool }}`."
      # Only the scheduler can say that a silent node should be up.
      - alert: RanqAgentDown
        expr: |
          up{job="ranq-nodes"} == 0
            and on (node) ranq_node_state{state!="starting"} == 1
            unless on (node) node:ranq_excused
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent of {{ $labels.node }} does not answer Prometheus; see `ranq node show {{ $labels.node }}`."
      # A prep may be what mends the check, as when it installs a driver.
      - alert: RanqNodeCheckFailing
        expr: |
          ranq_node_check_failing{check!="eviction"} == 1
            unless on (node) node:ranq_excused
            unless on (node) ranq_node_state{state=~"starting|preparing"} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} fails {{ $labels.check }}; see `ranq node show {{ $labels.node }}`."
      - alert: RanqNodeOutOfService
        expr: ranq_node_state{state=~"lost|unhealthy"} == 1 unless on (node) node:ranq_excused
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has been {{ $labels.state }} for 5 minutes."
      - alert: RanqNodeVerifyFailed
        expr: ranq_node_verify_failed == 1 unless on (node) node:ranq_excused
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is new, and cannot pass `ranq pool verify`; see `ranq node show {{ $labels.node }}`."
      - alert: RanqGpuThrottled
        expr: ranq_gpu_throttled{reason!="power_cap"} == 1 unless on (node) node:ranq_excused
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A GPU of {{ $labels.node }} is slowed by {{ $labels.reason }}, and paces its whole job."
      - alert: RanqFabricErrors
        expr: |
          increase(ranq_rdma_port_events_total{event=~"symbol_error|port_rcv_errors|link_error_recovery"}[15m]) > 10
            unless on (node) max_over_time(node:ranq_excused[15m])
        labels: {severity: warning}
        annotations:
          summary: "Port {{ $labels.port }} of {{ $labels.node }} counts {{ $labels.event }}; check its cable."
      - alert: RanqNodeDiskFilling
        expr: ranq_agent_disk_free_bytes / ranq_agent_disk_size_bytes < 0.1 unless on (node) node:ranq_excused
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The disk for jobs on {{ $labels.node }} is over 90% full."
      - alert: RanqNodeMemoryLow
        expr: ranq_agent_memory_available_bytes / ranq_agent_memory_size_bytes < 0.03 unless on (node) node:ranq_excused
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has under 3% of its memory left, so a job there may be killed."
      # Full CPUs are what jobs are for, so only a node that has none is of note.
      - alert: RanqNodeBusyWithoutJobs
        expr: |
          sum by (node, pool) (rate(ranq_agent_cpu_seconds_total{mode!~"idle|iowait|steal"}[5m]))
            / sum by (node, pool) (rate(ranq_agent_cpu_seconds_total[5m])) > 0.5
            and on (node) max_over_time(ranq_agent_jobs[5m]) == 0
            and on (node) ranq_agent_ready == 1
            unless on (node) node:ranq_excused
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has no job, but something keeps over half of its CPUs busy."

  - name: ranq-jobs
    rules:
      - alert: RanqQueueWaitLong
        expr: ranq_queue_oldest_wait_seconds > 12 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A job has waited over 12 hours for nodes of pool {{ $labels.pool }}; see `ranq jobs` and `ranq why`."
      # A job that saves seldom has an old save point while each checkpoint is copied, hence the `for`.
      - alert: RanqSavePointOld
        expr: ranq_job_save_point_age_seconds > 1800
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_id }} has had no save point for over an hour, so a lost node would cost that work; see `ranq show {{ $labels.job_id }}`."
      - alert: RanqJobGpusIdle
        expr: |
          max by (job_id, pool) (
            ranq_gpu_job_info * on (node, gpu) group_left
              max by (node, gpu) (max_over_time(ranq_gpu_utilization_ratio[5m]))
          ) < 0.01
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Job {{ $labels.job_id }} has used none of its GPUs for an hour; see `ranq top {{ $labels.job_id }}`."
