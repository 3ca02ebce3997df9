# The flags of `ranq agent run`, with `_` for `-`. After a change, restart ranq-agent.
state: /var/lib/ranq
token_file: /etc/ranq/join-token

# For Prometheus on another machine. This port has no authentication.
# http: 0.0.0.0:7402
