# The flags of `ranq scheduler run`, with `_` for `-`. After a change, restart ranq-scheduler.
state: /var/lib/ranq-scheduler

# Uncomment both for nodes and users on other machines. `advertise` is the name by which they reach this one.
# listen: 0.0.0.0:7400
# advertise: head.internal

# For Prometheus on another machine. This port has no authentication.
# http: 0.0.0.0:7401

# To announce ended jobs and unhealthy nodes. The URL is a secret, but `chmod 600` alone locks the
# scheduler out of this file: see "Secrets in the scheduler's config" in docs/images.md.
# webhook: https://hooks.example.com/services/T000/B000/XXXX
