"""The demo's table and plot."""

from pathlib import Path

from matplotlib.figure import Figure

from ekfac.demo.race import Point


def describe(curves: dict[str, list[Point]]) -> str:
    target = curves["AdamW"][-1].loss
    lines = ["", "          held-out loss  accuracy  seconds  seconds to AdamW's final loss"]
    for name, curve in curves.items():
        last = curve[-1]
        reached = next((f"{point.seconds:.1f}" for point in curve if point.loss <= target), "never")
        lines.append(
            f"{name:10}{last.loss:13.4f}{last.accuracy:10.1%}{last.seconds:9.1f}{reached:>31}"
        )
    return "\n".join(lines)


def plot(curves: dict[str, list[Point]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, field, label in zip(panels, ("step", "seconds"), ("Steps", "Seconds"), strict=True):
        for name, curve in curves.items():
            panel.plot([getattr(p, field) for p in curve], [p.loss for p in curve], label=name)
        panel.axhline(
            curves["AdamW"][-1].loss, color="grey", linestyle=":", label="AdamW's final loss"
        )
        panel.set(xlabel=label, yscale="log")
    panels[0].set_ylabel("Held-out loss")
    panels[1].legend()
    figure.savefig(path, dpi=110)
