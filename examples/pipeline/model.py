"""Logistic regression on the powers of a point's coordinates."""

import json
import math
import os
from pathlib import Path

Example = tuple[list[float], bool]


def load(split: str, degree: int) -> list[Example]:
    rows = json.loads(Path(os.environ["RANQ_INPUT_DATA"], f"{split}.json").read_text())
    powers = range(1, degree + 1)
    return [([1.0, *(v**n for n in powers for v in (x, y))], inside) for x, y, inside in rows]


def predict(weights: list[float], features: list[float]) -> float:
    score = sum(weight * feature for weight, feature in zip(weights, features, strict=True))
    return 1 / (1 + math.exp(-score))


def measure(weights: list[float], examples: list[Example]) -> dict[str, float]:
    # The probability that the model gives to each right answer.
    rights = [abs(predict(weights, features) - (not inside)) for features, inside in examples]
    return {
        "loss": -sum(math.log(max(right, 1e-12)) for right in rights) / len(rights),
        "accuracy": sum(right > 0.5 for right in rights) / len(rights),
    }
