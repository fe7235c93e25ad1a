// When each step runs: as predicted, as measured, and under the other placement. All share one scale.
{
  const other = report.alternative;
  const charts = [
    [`Predicted, by the ${report.placement} placement`, report, "predicted"],
    report.measured_seconds !== null && ["Measured", report, "measured"],
    other && [`Predicted, by the ${other.placement} placement`, other, "predicted"],
  ].filter(Boolean);
  const timesOf = (step, kind) => [step[`${kind}_start`], step[`${kind}_seconds`]];
  const ends = charts.flatMap(([, { steps }, kind]) => steps.map((step) => timesOf(step, kind)));
  const span = most(ends.map(([start, seconds]) => start + seconds)) || 1e-6;
  const percent = (seconds) => `${(100 * seconds) / span}%`;
  const bars = [];

  function drawBar(plan, step, kind) {
    const [start, seconds] = timesOf(step, kind);
    const style = `${tint(step.device)}; left: ${percent(start)}; width: ${percent(seconds)}`;
    const title = `Step ${step.index} on ${label(step.device)}: ${duration(seconds)}`;
    const text = seconds / span > 0.04 ? step.index : "";
    if (plan !== report) return html("button", { class: "bar", style, title, disabled: "" }, text);
    const bar = html("button", { class: "bar", style, title, onclick: () => select({ step }) }, text);
    bars.push([bar, step.index]);
    return bar;
  }

  function drawChart([title, plan, kind]) {
    const steps = plan.steps.filter((step) => step[`${kind}_seconds`] !== null);
    const total = duration(plan[`${kind}_seconds`]) + (plan.simulated ? " (simulated)" : "");
    const lanes = report.devices.map(({ name }) => {
      const own = steps.filter((step) => step.device === name).map((step) => drawBar(plan, step, kind));
      const track = html("div", { class: "track" }, own);
      return own.length ? html("div", { class: "lane" }, chip(name, name), track) : [];
    });
    return [html("h3", {}, `${title}: ${total}`), lanes];
  }

  const decade = 10 ** Math.floor(Math.log10(span / 5));
  const tick = [1, 2, 5, 10].map((factor) => factor * decade).find((each) => span / each <= 5);
  const ticks = Array.from({ length: Math.ceil((0.88 * span) / tick) }, (_, at) =>
    html("span", { style: `left: ${percent(at * tick)}` }, at ? duration(at * tick) : "0"),
  );
  const axis = html("div", { class: "lane" }, html("span"), html("div", { class: "track axis" }, ticks));
  const note = report.control_flow.length ? "A step in a loop is drawn once, at its first run." : [];
  filled(byId("timeline"), {}, [charts.map(drawChart), axis, html("p", { class: "dim" }, note)]);

  onSelect(({ node, step }) => {
    for (const [bar, index] of bars) bar.classList.toggle("chosen", index === (step?.index ?? node?.step));
  });
}

