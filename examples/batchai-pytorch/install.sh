#!/usr/bin/env bash
# Job preparation, which runs in each node's container.
set -eu
install -D "$AZ_BATCHAI_JOB_MOUNT_ROOT/scripts/classify.py" "$AZ_BATCHAI_JOB_TEMP_DIR/code/classify.py"
python -c 'import torch; print("PyTorch", torch.__version__)'
