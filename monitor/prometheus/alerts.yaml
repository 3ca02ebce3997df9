groups:
  - name: ranq
    rules:
      - alert: RanqSchedulerDown
        expr: up{job="ranq-scheduler"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The scheduler does not answer. Unless it was stopped cleanly, jobs pause after their lease.
      - alert: RanqNodeCheckFailing
        expr: ranq_node_check_failing == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} fails {{ $labels.check }}; see `ranq node show {{ $labels.node }}`."
      - alert: RanqNodeOutOfService
        expr: ranq_node_state{state=~"lost|unhealthy"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has been {{ $labels.state }} for 5 minutes."
      - alert: RanqGpuThrottled
        expr: ranq_gpu_throttled{reason!="power_cap"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A GPU of {{ $labels.node }} is slowed by {{ $labels.reason }}, and paces its whole job."
      - alert: RanqFabricErrors
        expr: increase(ranq_rdma_port_events_total{event=~"symbol_error|port_rcv_errors|link_error_recovery"}[15m]) > 10
        labels: {severity: warning}
        annotations:
          summary: "Port {{ $labels.port }} of {{ $labels.node }} counts {{ $labels.event }}; check its cable."
      - alert: RanqNodeDiskFilling
        expr: ranq_agent_disk_free_bytes / ranq_agent_disk_size_bytes < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The disk for jobs on {{ $labels.node }} is over 90% full."
