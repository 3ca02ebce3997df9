# Scrapes a ranq scheduler, and the nodes that it lists. Put its --http address in both places.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: ranq-scheduler
    static_configs:
      - targets: ["127.0.0.1:7401"]
  - job_name: ranq-nodes
    http_sd_configs:
      - url: http://127.0.0.1:7401/targets
        refresh_interval: 15s
