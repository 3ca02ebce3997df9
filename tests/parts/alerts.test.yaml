# promtool test rules alerts.test.yaml
#
# Each check lists all the alerts that fire at that time, so every other series is shown to be silent.
rule_files: [../../monitor/prometheus/alerts.yaml]

tests:
  - name: a scheduler is down for longer than a restart
    interval: 1m
    input_series:
      - {series: 'up{job="ranq-scheduler"}', values: 1 0 1 0x5}
      - {series: 'up{job="another"}', values: 0x8}
    promql_expr_test:
      - expr: &firing count by (alertname, node, job_id, pool) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: *firing
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="RanqSchedulerDown"}', value: 1}

  - name: no scheduler leads
    interval: 1m
    input_series:
      - {series: 'ranq_scheduler_leader{instance="a"}', values: 1x4 0x5}
      - {series: 'ranq_scheduler_leader{instance="b"}', values: 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="RanqNoLeader"}', value: 1}

  - name: one commit in twenty is slow, and then half of them
    interval: 1m
    input_series:
      - {series: 'ranq_scheduler_commit_duration_seconds_bucket{le="0.5"}', values: 0+95x20 1950+50x20}
      - {series: 'ranq_scheduler_commit_duration_seconds_bucket{le="1"}', values: 0+100x41}
      - {series: 'ranq_scheduler_commit_duration_seconds_bucket{le="+Inf"}', values: 0+100x41}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="RanqCommitsSlow"}', value: 1}

  - name: the scheduler's disk fills
    interval: 1m
    input_series:
      - {series: 'ranq_scheduler_disk_size_bytes', values: 100x60}
      - {series: 'ranq_scheduler_disk_reserved_bytes', values: 5x60}
      - {series: 'ranq_scheduler_disk_free_bytes', values: 16x19 14x19 5x19}
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 39m
        exp_samples:
          - {labels: '{alertname="RanqSchedulerDiskFilling"}', value: 1}
      - expr: *firing
        eval_time: 42m
        exp_samples:
          - {labels: '{alertname="RanqSchedulerDiskFilling"}', value: 1}
          - {labels: '{alertname="RanqSchedulerDiskFull"}', value: 1}

  - name: a file is refused for a moment, and later again and again
    interval: 1m
    input_series:
      - {series: 'ranq_jobs_waiting_for_disk', values: 0 1 0x8 1 1 0 1 1 0 1 1}
    promql_expr_test:
      - expr: *firing
        eval_time: 7m
        exp_samples: []
      - expr: *firing
        eval_time: 17m
        exp_samples:
          - {labels: '{alertname="RanqJobsWaitForDisk"}', value: 1}

  - name: new nodes come up, and some fail their tests
    interval: 1m
    input_series:
      - {series: 'ranq_node_check_failing{node="booting", check="gpu_driver"}', values: 1x9}
      - {series: 'ranq_node_state{node="booting", state="starting"}', values: 1x9}
      - {series: 'ranq_node_check_failing{node="installing", check="gpu_driver"}', values: 1x9}
      - {series: 'ranq_node_state{node="installing", state="preparing"}', values: 1x4 0x4}
      - {series: 'ranq_node_verify_failed{node="slow"}', values: 1x9}
      - {series: 'ranq_node_verify_failed{node="drained"}', values: 1x9}
      - {series: 'ranq_node_drained{node="drained"}', values: 1x9}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="RanqNodeVerifyFailed", node="slow"}', value: 1}
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="RanqNodeVerifyFailed", node="slow"}', value: 1}
          - {labels: '{alertname="RanqNodeCheckFailing", node="installing"}', value: 1}

  - name: agents are down
    interval: 1m
    input_series:
      - {series: 'up{job="ranq-nodes", node="well"}', values: 1x60}
      - {series: 'ranq_node_state{node="well", state="ready"}', values: 1x60}
      - {series: 'ranq_node_drained{node="well"}', values: 0x60}
      - {series: 'up{job="ranq-nodes", node="walled"}', values: 0x60}
      - {series: 'ranq_node_state{node="walled", state="ready"}', values: 1x60}
      - {series: 'ranq_node_drained{node="walled"}', values: 0x60}
      - {series: 'up{job="ranq-nodes", node="dead"}', values: 0x60}
      - {series: 'ranq_node_state{node="dead", state="lost"}', values: 1x60}
      - {series: 'ranq_node_drained{node="dead"}', values: 0x60}
      - {series: 'up{job="ranq-nodes", node="drained"}', values: 0x60}
      - {series: 'ranq_node_state{node="drained", state="lost"}', values: 1x60}
      - {series: 'ranq_node_drained{node="drained"}', values: 1x19 0x20}
      - {series: 'up{job="ranq-nodes", node="off"}', values: 0x60}
      - {series: 'ranq_node_state{node="off", state="off"}', values: 1x60}
      - {series: 'ranq_node_drained{node="off"}', values: 0x60}
      - {series: 'up{job="ranq-nodes", node="booting"}', values: 0x60}
      - {series: 'ranq_node_state{node="booting", state="starting"}', values: 1x60}
      - {series: 'ranq_node_state{node="booting", state="ready"}', values: 0x60}
      - {series: 'ranq_node_drained{node="booting"}', values: 0x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 24m
        exp_samples:
          - {labels: '{alertname="RanqAgentDown", node="walled"}', value: 1}
          - {labels: '{alertname="RanqAgentDown", node="dead"}', value: 1}
          - {labels: '{alertname="RanqNodeOutOfService", node="dead"}', value: 1}
      - expr: *firing
        eval_time: 26m
        exp_samples:
          - {labels: '{alertname="RanqAgentDown", node="walled"}', value: 1}
          - {labels: '{alertname="RanqAgentDown", node="dead"}', value: 1}
          - {labels: '{alertname="RanqNodeOutOfService", node="dead"}', value: 1}
          - {labels: '{alertname="RanqAgentDown", node="drained"}', value: 1}
          - {labels: '{alertname="RanqNodeOutOfService", node="drained"}', value: 1}

  - name: checks fail
    interval: 1m
    input_series:
      - {series: 'ranq_node_check_failing{node="broken", check="gpu_xid"}', values: 1x60}
      - {series: 'ranq_node_state{node="broken", state="unhealthy"}', values: 1x60}
      - {series: 'ranq_node_drained{node="broken"}', values: 0x60}
      - {series: 'ranq_node_check_failing{node="drained", check="gpu_xid"}', values: 1x60}
      - {series: 'ranq_node_state{node="drained", state="unhealthy"}', values: 1x60}
      - {series: 'ranq_node_drained{node="drained"}', values: 1x60}
      - {series: 'ranq_node_check_failing{node="off", check="gpu_xid"}', values: 1x60}
      - {series: 'ranq_node_state{node="off", state="off"}', values: 1x60}
      - {series: 'ranq_node_check_failing{node="spot", check="eviction"}', values: 1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="RanqNodeCheckFailing", node="broken"}', value: 1}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="RanqNodeCheckFailing", node="broken"}', value: 1}
          - {labels: '{alertname="RanqNodeOutOfService", node="broken"}', value: 1}

  - name: an agent's word on its drain counts only if no scheduler has one
    interval: 1m
    input_series:
      - {series: 'ranq_gpu_throttled{node="alone", reason="hardware_thermal"}', values: 1x60}
      - {series: 'ranq_agent_drained{node="alone"}', values: 1x60}
      - {series: 'ranq_gpu_throttled{node="resumed", reason="hardware_thermal"}', values: 1x60}
      - {series: 'ranq_agent_drained{node="resumed"}', values: 1x60}
      - {series: 'ranq_node_drained{node="resumed"}', values: 0x60}
      - {series: 'up{job="ranq-nodes", node="silent"}', values: 0x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RanqGpuThrottled", node="resumed"}', value: 1}

  - name: GPUs are throttled, and cables fail
    interval: 1m
    input_series:
      - {series: 'ranq_gpu_throttled{node="hot", reason="hardware_thermal"}', values: 1x60}
      - {series: 'ranq_gpu_throttled{node="capped", reason="power_cap"}', values: 1x60}
      - {series: 'ranq_gpu_throttled{node="drained", reason="hardware_thermal"}', values: 1x60}
      - {series: 'ranq_node_drained{node="drained"}', values: 1x60}
      - {series: 'ranq_rdma_port_events_total{node="cable", event="symbol_error"}', values: 0+5x60}
      - {series: 'ranq_rdma_port_events_total{node="old", event="symbol_error"}', values: 900x60}
      - {series: 'ranq_rdma_port_events_total{node="replugged", event="symbol_error"}', values: 0+50x10 500x20}
      - {series: 'ranq_node_drained{node="replugged"}', values: 1x10 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
        exp_samples:
          - {labels: '{alertname="RanqGpuThrottled", node="hot"}', value: 1}
          - {labels: '{alertname="RanqFabricErrors", node="cable"}', value: 1}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="RanqGpuThrottled", node="hot"}', value: 1}
          - {labels: '{alertname="RanqFabricErrors", node="cable"}', value: 1}

  - name: disk and memory run low
    interval: 1m
    input_series:
      - {series: 'ranq_agent_disk_size_bytes{node="well"}', values: 100x60}
      - {series: 'ranq_agent_disk_free_bytes{node="well"}', values: 11x60}
      - {series: 'ranq_agent_memory_size_bytes{node="well"}', values: 100x60}
      - {series: 'ranq_agent_memory_available_bytes{node="well"}', values: 4x60}
      - {series: 'ranq_agent_disk_size_bytes{node="full"}', values: 100x60}
      - {series: 'ranq_agent_disk_free_bytes{node="full"}', values: 9x60}
      - {series: 'ranq_agent_memory_size_bytes{node="full"}', values: 100x60}
      - {series: 'ranq_agent_memory_available_bytes{node="full"}', values: 2x60}
      - {series: 'ranq_agent_disk_size_bytes{node="drained"}', values: 100x60}
      - {series: 'ranq_agent_disk_free_bytes{node="drained"}', values: 9x60}
      - {series: 'ranq_agent_memory_size_bytes{node="drained"}', values: 100x60}
      - {series: 'ranq_agent_memory_available_bytes{node="drained"}', values: 2x60}
      - {series: 'ranq_node_drained{node="drained"}', values: 1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="RanqNodeDiskFilling", node="full"}', value: 1}
          - {labels: '{alertname="RanqNodeMemoryLow", node="full"}', value: 1}

  - name: CPUs are busy
    interval: 1m
    input_series:
      - {series: 'ranq_agent_cpu_seconds_total{node="stray", mode="user"}', values: 0+40x60}
      - {series: 'ranq_agent_cpu_seconds_total{node="stray", mode="idle"}', values: 0+20x60}
      - {series: 'ranq_agent_jobs{node="stray"}', values: 0x60}
      - {series: 'ranq_agent_ready{node="stray"}', values: 1x60}
      - {series: 'ranq_agent_cpu_seconds_total{node="idle", mode="user"}', values: 0+5x60}
      - {series: 'ranq_agent_cpu_seconds_total{node="idle", mode="idle"}', values: 0+55x60}
      - {series: 'ranq_agent_jobs{node="idle"}', values: 0x60}
      - {series: 'ranq_agent_ready{node="idle"}', values: 1x60}
      - {series: 'ranq_agent_cpu_seconds_total{node="working", mode="user"}', values: 0+60x60}
      - {series: 'ranq_agent_cpu_seconds_total{node="working", mode="idle"}', values: 0+0x60}
      - {series: 'ranq_agent_jobs{node="working"}', values: 1x60}
      - {series: 'ranq_agent_ready{node="working"}', values: 1x60}
      - {series: 'ranq_agent_cpu_seconds_total{node="preparing", mode="user"}', values: 0+60x60}
      - {series: 'ranq_agent_cpu_seconds_total{node="preparing", mode="idle"}', values: 0+0x60}
      - {series: 'ranq_agent_jobs{node="preparing"}', values: 0x60}
      - {series: 'ranq_agent_ready{node="preparing"}', values: 0x60}
      - {series: 'ranq_agent_cpu_seconds_total{node="drained", mode="user"}', values: 0+60x60}
      - {series: 'ranq_agent_cpu_seconds_total{node="drained", mode="idle"}', values: 0+0x60}
      - {series: 'ranq_agent_jobs{node="drained"}', values: 0x60}
      - {series: 'ranq_agent_ready{node="drained"}', values: 1x60}
      - {series: 'ranq_node_drained{node="drained"}', values: 1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: []
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="RanqNodeBusyWithoutJobs", node="stray"}', value: 1}

  - name: jobs wait
    interval: 1m
    input_series:
      - {series: 'ranq_queue_oldest_wait_seconds{pool="stuck"}', values: 43000+60x20}
      - {series: 'ranq_queue_oldest_wait_seconds{pool="busy"}', values: 3600+60x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: []
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="RanqQueueWaitLong", pool="stuck"}', value: 1}

  - name: one job cannot be saved, and another copies its daily checkpoint
    interval: 1m
    input_series:
      - {series: 'ranq_job_save_point_age_seconds{job_id="1"}', values: 0+60x90}
      - {series: 'ranq_job_save_point_age_seconds{job_id="2"}', values: _x45 86400+60x20 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 55m
        exp_samples: []
      - expr: *firing
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="RanqSavePointOld", job_id="1"}', value: 1}
      - expr: *firing
        eval_time: 85m
        exp_samples:
          - {labels: '{alertname="RanqSavePointOld", job_id="1"}', value: 1}

  - name: one job uses none of its GPUs, one uses some, and one has just got its own
    interval: 1m
    input_series:
      - {series: 'ranq_gpu_job_info{node="a", gpu="A", job_id="1"}', values: 1x90}
      - {series: 'ranq_gpu_utilization_ratio{node="a", gpu="A"}', values: 0x90}
      - {series: 'ranq_gpu_job_info{node="a", gpu="B", job_id="2"}', values: 1x90}
      - {series: 'ranq_gpu_utilization_ratio{node="a", gpu="B"}', values: 0x90}
      - {series: 'ranq_gpu_job_info{node="b", gpu="A", job_id="2"}', values: 1x90}
      - {series: 'ranq_gpu_utilization_ratio{node="b", gpu="A"}', values: 0.9x90}
      - {series: 'ranq_gpu_job_info{node="b", gpu="B", job_id="3"}', values: _x50 1x40}
      - {series: 'ranq_gpu_utilization_ratio{node="b", gpu="B"}', values: 0x90}
    promql_expr_test:
      - expr: *firing
        eval_time: 55m
        exp_samples: []
      - expr: *firing
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="RanqJobGpusIdle", job_id="1"}', value: 1}

  - name: one rollout stays stopped, and another is undone at once
    interval: 1m
    input_series:
      - {series: 'ranq_rollout_stopped{pool="left", kind="rollout"}', values: 1x10}
      - {series: 'ranq_rollout_stopped{pool="undone", kind="rollout"}', values: 1x2 0x8}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: []
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="RanqRolloutStopped", pool="left"}', value: 1}
