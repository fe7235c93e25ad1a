// The graph, its overview, and the search.
{
  const WIDTH = 170, HEIGHT = 34, PITCH = 56, GUTTER = 22, TRACK = 6, MARGIN = 8;
  const { nodes, edges } = report, pane = byId("graph");

  const tracks = new Array(most(nodes.map((node) => node.column)) + 1).fill(0);
  for (const [source, , track] of edges) {
    tracks[nodes[source].column] = Math.max(tracks[nodes[source].column], track ?? 0);
  }
  const lefts = [MARGIN];
  for (const count of tracks) lefts.push(lefts.at(-1) + WIDTH + GUTTER + count * TRACK);
  const rows = most(nodes.map((node) => node.row)) + 1;
  const left = (node) => lefts[node.column], top = (node) => MARGIN + node.row * PITCH;
  const clipped = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

  function drawEdge([source, target, track]) {
    const from = nodes[source], to = nodes[target], gap = PITCH - HEIGHT;
    const start = left(from) + WIDTH / 2, end = left(to) + WIDTH / 2, y = top(from) + HEIGHT;
    const x = track === null ? start : left(from) + WIDTH + GUTTER / 2 + track * TRACK;
    const bend = (a, b, y) => `C${a} ${y + gap * 0.8} ${b} ${y + gap * 0.2} ${b} ${y + gap}`;
    const away = track === null ? "" : bend(start, x, y);
    const crossing = !from.end && !to.end && from.step !== to.step;
    const d = `M${start} ${y}${away}V${top(to) - gap}${bend(x, end, top(to) - gap)}`;
    return svg("path", { class: `edge ${crossing ? "crossing" : ""}`, d });
  }

  function drawNode(node) {
    const { type = "" } = node.outputs[0] ?? node.inputs[0] ?? {};
    const title = node.end ? node.name : `${node.index} ${node.kind}`;
    const attributes = { class: `node ${node.end ? "end" : ""}`, style: tint(node.device) };
    return svg(
      "g",
      { ...attributes, transform: `translate(${left(node)} ${top(node)})`, onclick: () => select({ node }) },
      svg("title", {}, node.end ? `${node.end} ${title}` : `${title} on ${label(node.device)}`),
      svg("rect", { width: WIDTH, height: HEIGHT, rx: node.end ? HEIGHT / 2 : 5 }),
      svg("text", { x: WIDTH / 2, y: 15, "text-anchor": "middle" }, clipped(title, 24)),
      svg("text", { x: WIDTH / 2, y: 27, "text-anchor": "middle", class: "dim" }, clipped(type, 27)),
    );
  }

  const captions = report.captions.map((each) => svg("text", { x: MARGIN, y: top(each) + 42 }, each.scope));
  const width = lefts.at(-1), height = rows * PITCH, layer = svg("g");
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}` }, layer, captions);
  pane.append(picture);

  // Only what is in view is in the document, which keeps a graph of thousands of nodes quick.
  const paths = [], boxes = [];
  let chosen = {}, isFaded = () => false;
  function paint() {
    const first = pane.scrollTop / scale / PITCH - 8, last = first + pane.clientHeight / scale / PITCH + 16;
    const near = pane.scrollLeft / scale - 2 * WIDTH, far = near + pane.clientWidth / scale + 3 * WIDTH;
    const shown = [];
    edges.forEach(([source, target], at) => {
      if (nodes[target].row < first || nodes[source].row > last) return;
      shown.push((paths[at] ??= drawEdge(edges[at])));
      paths[at].classList.toggle("chosen", chosen.node === nodes[source] || chosen.node === nodes[target]);
    });
    nodes.forEach((node, at) => {
      if (node.row < first || node.row > last || left(node) < near || left(node) > far) return;
      shown.push((boxes[at] ??= drawNode(node)));
      boxes[at].classList.toggle("chosen", isChosen(node));
      boxes[at].classList.toggle("faded", isFaded(node, at));
    });
    layer.replaceChildren();
    filled(layer, {}, shown);
  }
  const isChosen = (node) => node === chosen.node || (!!chosen.step && node.step === chosen.step.index);
  pane.onscroll = paint;
  new ResizeObserver(paint).observe(pane);

  let scale = 1;
  function zoom(factor) {
    const middle = (pane.scrollTop + pane.clientHeight / 2) / scale, atTop = pane.scrollTop === 0;
    scale = Math.min(2, Math.max(0.1, scale * factor));
    filled(picture, { width: width * scale, height: height * scale }, []);
    if (!atTop) pane.scrollTop = middle * scale - pane.clientHeight / 2;
    paint();
  }
  zoom(Math.min(1, Math.max(0.65, (pane.clientWidth - 20) / width)));
  byId("smaller").onclick = () => zoom(1 / 1.3);
  byId("larger").onclick = () => zoom(1.3);

  const operations = nodes.filter((node) => !node.end), counts = new Map();
  for (const { device } of operations) counts.set(device, (counts.get(device) ?? 0) + 1);
  filled(byId("legend"), {}, [
    [...counts].map(([name, count]) => chip(name, `${label(name)}: ${count}`)),
    html("span", { class: "dim" }, "Dashed edges pass between steps"),
  ]);

  const overview = filled(byId("overview"), { width: 12, height: Math.min(rows, 4096) }, []);
  const brush = overview.getContext("2d");
  for (const node of operations.toSorted((a, b) => a.column - b.column)) {
    brush.fillStyle = colour(node.device);
    brush.fillRect(Math.min(4 * node.column, 8), Math.floor((node.row * overview.height) / rows), 12, 1);
  }
  overview.onclick = ({ offsetY }) => {
    pane.scrollTop = (offsetY / overview.clientHeight) * pane.scrollHeight - pane.clientHeight / 2;
  };

  onSelect((selection) => {
    chosen = selection;
    const node = nodes.find(isChosen);
    if (node) {
      const x = left(node) * scale - pane.scrollLeft, y = top(node) * scale - pane.scrollTop;
      if (y < 0 || y + HEIGHT * scale > pane.clientHeight) pane.scrollTop += y - pane.clientHeight / 3;
      if (x < 0 || x + WIDTH * scale > pane.clientWidth) pane.scrollLeft += x - pane.clientWidth / 3;
    }
    paint();
  });
  pane.onkeydown = (event) => {
    const node = nodes[nodes.indexOf(chosen.node) + { ArrowLeft: -1, ArrowRight: 1 }[event.key]];
    if (!node) return;
    event.preventDefault();
    select({ node });
  };

  const texts = nodes.map((node) => {
    const parts = [...node.outputs, ...(node.rejections ?? []), node].map((each) => [each.name, each.reason]);
    return [parts, node.device].join(" ").toLowerCase();
  });
  const search = byId("search");
  let matches = [];
  search.oninput = () => {
    const query = search.value.trim().toLowerCase();
    const byIndex = /^\d+$/.test(query);
    const fits = (node, at) => (byIndex ? node.index === Number(query) : texts[at].includes(query));
    isFaded = (node, at) => !byIndex && !fits(node, at);
    matches = query ? nodes.filter(fits) : [];
    byId("found").textContent = query && `${matches.length} found${matches.length > 1 ? "; Enter for next" : ""}`;
    select({ node: matches[0] });
  };
  search.onkeydown = ({ key }) => {
    if (key === "Enter") select({ node: matches[(matches.indexOf(chosen.node) + 1) % matches.length] });
  };
}

