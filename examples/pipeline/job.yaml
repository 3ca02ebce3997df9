- name: prepare
  send: prepare.py
  command: python3 prepare.py

- name: train
  inputs: {data: prepare}
  sweep: {DEGREE: [1, 2], LR: [0.01, 0.3, 3]}
  # Each task takes a whole node, as real training would. On GPU nodes, ask for `gpus` instead.
  exclusive: true
  send: [train.py, model.py]
  command: python3 train.py --degree $DEGREE --lr $LR

- name: evaluate
  inputs: {data: prepare, runs: train}
  send: [evaluate.py, model.py]
  command: python3 evaluate.py
