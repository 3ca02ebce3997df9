# HC44rs VMs have one 100 Gb/s InfiniBand port each.
name: hc
# The prep gives a new node's link time to come up. `expect` keeps watch from then on.
expect: {fabric_ports: 1, fabric_gbps: 100}
prep: |
  for try in 1 2 3 4 5; do
    for port in /sys/class/infiniband/*/ports/*; do
      grep -qsx InfiniBand "$port/link_layer" || continue
      read -r _ state <"$port/state"
      read -r rate _ <"$port/rate"
      echo "$port is $state at $rate Gb/s"
      [ "$state" = ACTIVE ] && [ "${rate%.*}" -ge 100 ] && exit 0
    done
    sleep 1
  done
  echo "no InfiniBand port is active at 100 Gb/s" >&2
  exit 1
prep_retries: 2
containers:
  runtime: apptainer
  # Where the nodes keep their MPIs.
  options: [--bind=/opt]
