"""Draw docs/performance.png from the tables of docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
COLOURS = ("#1a73e8", "#e8710a", "#9aa0a6")


def rows_under(heading):
    section = PAGE.read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    header, _, *rows = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]]
        for line in section.splitlines()
        if line.startswith("|")
    )
    return header, rows


def main():
    figure, (cpu, xla) = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    header, rows = rows_under("A step on the CPU")
    rows = [row for row in rows if row[0] == "Adagrad"]
    for number, colour in enumerate(COLOURS):
        times = [float(row[2 + number]) for row in rows]
        cpu.bar(np.arange(len(rows)) + (number - 1) / 4, times, 1 / 4, color=colour, label=header[2 + number])
    cpu.set(title="CPU, Adagrad", xticks=range(len(rows)), xticklabels=[row[1] for row in rows])

    header, rows = rows_under("A step on XLA's CPU device")
    for number, colour in enumerate(COLOURS):
        sizes, times = (
            [int(row[0].replace(",", "")) for row in rows],
            [float(row[1 + number]) for row in rows],
        )
        xla.plot(sizes, times, "o-", color=colour, label=header[1 + number].replace("`", ""))
    xla.set(title="XLA's CPU device, Adagrad", xlabel="rows", xscale="log")
    for axes in (cpu, xla):
        axes.set(ylabel="ms a step (lower is better)", yscale="log")
        axes.legend(frameon=False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    main()
