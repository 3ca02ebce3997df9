"""Each run of a sweep writes its value and its index."""

import os
from pathlib import Path

import hydra


@hydra.main(version_base=None)
def main(config):
    Path(f"ran-{config.rate}").write_text(os.environ["SLURM_ARRAY_TASK_ID"] + "\n")


main()
