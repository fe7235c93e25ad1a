"""Lays a graph out on a grid, from top to bottom, in time that grows little faster than its size.

The longest path runs down the first column and branches go to its right. An edge that would cross a
node takes a track in the gutter to the right of its source.
"""

import heapq
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from graphlib import TopologicalSorter

from nnsched.cli.report import Json, operations_of

Edge = tuple[int, int]


def draw(report: Json) -> Json:
    """Nodes with a row and a column, and edges as [source, target, track or None]. Each scope has rows."""
    scopes = defaultdict[str, list[Json]](list, main=[])
    scopes["main"] += ({**_end("input", each), "outputs": [each]} for each in report["inputs"])
    for operation in operations_of(report):
        scopes[operation["scope"]].append(operation)
    scopes["main"] += ({**_end("output", each), "inputs": [each]} for each in report["outputs"])
    nodes: list[Json] = []
    edges: list[list[int | None]] = []
    captions, top = [], 0
    for scope, members in scopes.items():
        if scope != "main":
            captions.append({"scope": scope, "row": top})
            top += 1
        links = _edges(members)
        cells = _cells(len(members), links)
        first, tracks = len(nodes), _tracks(cells, links)
        edges += ([first + source, first + target, tracks.get((source, target))] for source, target in links)
        for node, (row, column) in zip(members, cells, strict=True):
            nodes.append({**node, "row": top + row, "column": column})
        top += 1 + max((row for row, _ in cells), default=0)
    return {"nodes": nodes, "edges": edges, "captions": captions}


def _end(kind: str, tensor: Json) -> Json:
    return {"end": kind, "name": tensor["name"] or kind, "scope": "main", "inputs": [], "outputs": []}


def _edges(nodes: Sequence[Json]) -> list[Edge]:
    writers = {tensor["tensor"]: at for at, node in enumerate(nodes) for tensor in node["outputs"]}
    read = ((tensor["tensor"], at) for at, node in enumerate(nodes) for tensor in node["inputs"])
    return list(dict.fromkeys((writers[tensor], at) for tensor, at in read if tensor in writers))


def _cells(count: int, edges: Sequence[Edge]) -> list[tuple[int, int]]:
    """The row and column of each node."""
    parents: dict[int, list[int]] = {node: [] for node in range(count)}
    children: dict[int, list[int]] = {node: [] for node in range(count)}
    for source, target in edges:
        parents[target].append(source)
        children[source].append(target)
    order = list(TopologicalSorter(parents).static_order())
    rows, remaining, columns = [0] * count, [0] * count, [0] * count
    for node in order:
        rows[node] = max((rows[each] + 1 for each in parents[node]), default=0)
    for node in reversed(order):
        remaining[node] = max((remaining[each] + 1 for each in children[node]), default=0)
        if not parents[node]:  # An input stands just above its first reader.
            rows[node] = min((rows[each] - 1 for each in children[node]), default=0)
    by_row = defaultdict(list)
    for node in order:
        by_row[rows[node]].append(node)
    for row in sorted(by_row):
        wishes = {node: min((columns[each] for each in parents[node]), default=0) for node in by_row[row]}
        column = -1
        for node in sorted(wishes, key=lambda node: (not parents[node], wishes[node], -remaining[node])):
            column = columns[node] = max(wishes[node], column + 1)
    return list(zip(rows, columns, strict=True))


def _tracks(cells: Sequence[tuple[int, int]], edges: Sequence[Edge]) -> dict[Edge, int]:
    """For the edges that cannot drop straight down. Those from one source share a track."""
    taken = defaultdict(list)
    for row, column in sorted(cells):
        taken[column].append(row)
    detours = defaultdict(list)
    for source, target in edges:
        (row, column), (end, _) = cells[source], cells[target]
        if bisect_right(taken[column], row) < bisect_left(taken[column], end):
            detours[source].append(target)
    busy, free = defaultdict[int, list[tuple[int, int]]](list), defaultdict[int, list[int]](list)
    tracks = {}
    for source in sorted(detours, key=cells.__getitem__):
        row, column = cells[source]
        while busy[column] and busy[column][0][0] <= row + 1:
            heapq.heappush(free[column], heapq.heappop(busy[column])[1])
        track = heapq.heappop(free[column]) if free[column] else len(busy[column])
        heapq.heappush(busy[column], (max(cells[target][0] for target in detours[source]), track))
        tracks.update({(source, target): track for target in detours[source]})
    return tracks
