"""A measurement's figures, and their ratios to its targets."""

from dataclasses import dataclass, field


@dataclass
class Target:
    what: str
    value: float
    bound: float
    is_upper_bound: bool
    is_met: bool = field(init=False)

    def __post_init__(self) -> None:
        self.is_met = self.value <= self.bound if self.is_upper_bound else self.value >= self.bound

    def __str__(self) -> str:
        sign, verdict = "≤" if self.is_upper_bound else "≥", "" if self.is_met else ", **missed**"
        return f"{self.what} {number(self.value)} ({sign} {number(self.bound)}{verdict})"


@dataclass
class Row:
    work: str
    unit: str
    figures: dict[str, float]
    targets: list[Target] = field(default_factory=list)

    def ratio(self, above: str, below: str, *, least: float = 0, most: float = 0) -> "Row":
        """Nothing, if a peer is not installed."""
        if above in self.figures and below in self.figures:
            value = self.figures[above] / self.figures[below]
            self.targets.append(Target(f"{above} / {below}", value, least or most, most > 0))
        return self

    def at_most(self, figure: str, bound: float) -> "Row":
        self.targets.append(Target(figure, self.figures[figure], bound, is_upper_bound=True))
        return self

    def at_least(self, figure: str, bound: float) -> "Row":
        self.targets.append(Target(figure, self.figures[figure], bound, is_upper_bound=False))
        return self

    def __str__(self) -> str:
        figures = ", ".join(f"{name} {number(value)}" for name, value in self.figures.items())
        return f"| {self.work}, in {self.unit} | {figures} | {'; '.join(map(str, self.targets))} |"


HEAD = "| Work | Figures | Against the target |\n|---|---|---|"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
