// The panel that describes the selected operation or step, or else the whole plan.
{
  const link = (text, selection) => html("button", { class: "link", onclick: () => select(selection) }, text);
  const stepLink = (index) => link(`step\u00a0${index}`, { step: report.steps[index] });
  const joined = (parts) => parts.flatMap((part, at) => (at ? [", ", part] : [part]));
  const nameOf = ({ name, label, tensor }) => html("span", { class: "name", title: name }, label ?? `tensor ${tensor}`);
  const boundaries = [
    ...report.inputs.map((tensor) => ["input", tensor]),
    ...report.temporaries.map((tensor) => ["temporary", tensor]),
    ...report.outputs.map((tensor) => ["output", tensor]),
  ];

  function table(title, headers, rows) {
    const row = (tag) => (cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
    const head = headers.length ? row("th")(headers) : [];
    return rows.length ? [html("h3", {}, title), html("table", {}, head, rows.map(row("td")))] : [];
  }

  function stepsTable(title, steps) {
    const measured = report.measured_seconds === null ? [] : ["measured"];
    const row = (step) => [
      stepLink(step.index),
      chip(step.device),
      duration(step.predicted_seconds),
      ...measured.map(() => (step.measured_seconds === null ? "not run" : duration(step.measured_seconds))),
      size(step.transfer_bytes) + (step.transfer_seconds ? `, ${duration(step.transfer_seconds)}` : ""),
    ];
    return table(title, ["", "device", "predicted", ...measured, "transfers"], steps.map(row));
  }

  function memoryTable(tensors) {
    const role = ({ step, direction }) =>
      html("div", {}, stepLink(step), direction === "input" ? "\u00a0reads\u00a0" : "\u00a0writes\u00a0",
        pair(report.steps[step].preference).replace(" ", "\u00a0"));
    const row = ([kind, tensor]) => [
      [nameOf(tensor), html("div", { class: "dim" }, `${kind}, ${tensor.type}`)],
      pair(tensor.preference),
      tensor.roles.map(role),
      tensor.offset ?? "",
      tensor.padded_length ?? "",
    ];
    const headers = ["tensor", "prefers", "because", "offset", "padded"];
    return table("Memory: (alignment, padding)", headers, tensors.map(row));
  }

  const reasons = (node) => [
    [chip(node.device), `here: ${node.reason}`],
    ...node.rejections.map((each) => [chip(each.device), `not here: ${each.reason}`]),
  ];

  function aboutOperation(node) {
    const tensors = (list) => list.map((tensor) => [nameOf(tensor), tensor.type.replaceAll(" ", "\u00a0")]);
    const same = (each) => each.index === node.index;
    const other = report.alternative;
    const theirs = other?.steps.filter((step) => step.scope === node.scope && step.operations.some(same));
    const there = [...new Set(theirs?.map((step) => step.device))].join(" and ");
    const facts = [
      node.scope !== "main" && `In ${node.scope}.`,
      node.kind !== node.name && `Runs as ${node.kind}.`,
      node.feature_level ? `Needs feature level ${node.feature_level}.` : "NNAPI cannot express it.",
      node.interpreted && "Computed by the numpy reference.",
      there && `The ${other.placement} placement puts it on ${there}.`,
    ];
    return [
      html("h2", {}, `Operation ${node.index}: ${node.name}`),
      html("p", {}, facts.filter(Boolean).join(" ")),
      table("Reasons", [], reasons(node)),
      stepsTable("Part of", node.step === null ? [] : [report.steps[node.step]]),
      table("Reads", [], tensors(node.inputs)),
      table("Writes", [], tensors(node.outputs)),
    ];
  }

  function aboutStep(step) {
    const groups = new Map();
    for (const node of report.nodes.filter((each) => each.step === step.index)) {
      const key = JSON.stringify([node.reason, node.rejections]);
      if (!groups.has(key)) groups.set(key, []);
      groups.get(key).push(node);
    }
    const links = (group) => joined(group.map((node) => link(node.index, { node })));
    return [
      html("h2", {}, `Step ${step.index} on ${label(step.device)}`),
      html("p", {}, step.after.length ? ["After ", joined(step.after.map(stepLink))] : []),
      stepsTable("Time", [step]),
      [...groups.values()].map((group) => table(["Operations ", links(group)], [], reasons(group[0]))),
      memoryTable(boundaries.filter(([, { roles }]) => roles.some((role) => role.step === step.index))),
    ];
  }

  const aboutEnd = (node) => [
    html("h2", {}, `The model's ${node.end}`),
    memoryTable([[node.end, node.inputs[0] ?? node.outputs[0]]]),
  ];

  const aboutPlan = () => [
    html("h2", {}, "The plan"),
    html("p", { class: "dim" }, "Select an operation or a step to see why it is where it is."),
    stepsTable("Steps", report.steps),
    memoryTable(boundaries),
    report.pools.map(({ scope, size }) => html("p", { class: "dim" }, `The pool of ${scope} takes ${size} bytes.`)),
  ];

  onSelect(({ node, step }) => {
    const about = node ? (node.end ? aboutEnd(node) : aboutOperation(node)) : step && aboutStep(step);
    const back = html("p", { style: "float: right" }, link("Whole plan", {}));
    byId("details").replaceChildren(html("div", {}, about ? [back, about] : aboutPlan()));
    byId("details").scrollTop = 0;
  });
  select({});
}
