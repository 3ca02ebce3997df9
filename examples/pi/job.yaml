# Four ranks on two nodes work out pi together, over plain TCP. Needs only a C compiler.
name: pi
nodes: 2
ranks_per_node: 2
send: [pi.c]
prep: cc -O2 -o pi pi.c && echo "compiled pi.c"
command: ./pi "$RANQ_OUTPUT/pi.txt"
time_limit: 5m
