"""Stands for your preprocessing: points of a square, and whether each is in a circle."""

import json
import math
import os
import random
from pathlib import Path

generator = random.Random(1)
for split, count in [("train", 600), ("validation", 300), ("test", 300)]:
    points = [(generator.uniform(-1, 1), generator.uniform(-1, 1)) for _ in range(count)]
    rows = [(x, y, math.hypot(x, y) < 0.8) for x, y in points]
    Path(os.environ["RANQ_OUTPUT"], f"{split}.json").write_text(json.dumps(rows))
    print(f"{split}: {count} rows")
