"""Plots the lead over the better peer, and the mixed workload."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks.side_by_side.headline import OURS, OURS_INT8, ROWS, advantage
from chiasm.documents import Json


def draw(figures: Json, path: Path) -> None:
    figure = Figure((11, 4), layout="constrained")
    lead, load = figure.subplots(1, 2, width_ratios=(3, 2))
    servers, places = figures["headline"]["servers"], np.arange(len(ROWS))
    peers = [servers[name] for name in figures["headline"]["peers"]]
    for name, shift, colour in ((OURS, -0.2, "C0"), (OURS_INT8, 0.2, "C9")):
        factors = np.array([advantage(row, servers[name], peers) for row in ROWS])
        bars = lead.barh(places + shift, factors - 1, 0.4, left=1, label=name, color=colour)
        lead.bar_label(bars, [f"{each:.1f}x" for each in factors], padding=2)
    lead.set_yticks(places, [row.label.format(streams=16) for row in ROWS.values()])
    lead.set(xscale="log", title="Lead over the better peer", xticks=[], xmargin=0.15)
    lead.minorticks_off()
    lead.invert_yaxis()
    lead.legend()

    rates = np.array(figures["mixed"]["rates"])
    for name, shares in figures["mixed"]["shares"].items():
        load.plot(rates, rates * shares, "o-", label=name)
    load.set(title="Mixed workload", xlabel="Requests/s offered", ylabel="Requests/s within the limits")
    load.legend()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
