# The flags of `ranq scheduler run`.
state: /var/lib/ranq-scheduler

# For nodes and users on other machines, with the name by which they reach this one.
# listen: 0.0.0.0:7400
# advertise: head.internal

# For Prometheus on another machine. It has no authentication.
# http: 0.0.0.0:7401

# To announce ended jobs and unhealthy nodes. The URL is a secret, so let only the scheduler read this file.
# webhook: https://hooks.example.com/services/T000/B000/XXXX
