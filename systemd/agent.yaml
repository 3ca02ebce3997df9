# The flags of `ranq agent run`.
state: /var/lib/ranq
token_file: /etc/ranq/join-token

# For Prometheus on another machine. It has no authentication.
# http: 0.0.0.0:7402
