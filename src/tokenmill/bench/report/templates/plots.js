// Draws the charts that report/charts.py and stages.py describe.
const style = getComputedStyle(document.documentElement);
const color = (name) => style.getPropertyValue(name).trim();
// Plotly reads tags and formulas in names and labels, and a run's name is the user's text.
const asText = (text) => text.replace(/[&<>$]/g, (mark) => `&#${mark.charCodeAt(0)};`);

function line(series) {
  const each = (read) => series.points.map(read);
  return {
    name: asText(series.name),
    x: each((point) => point.x),
    y: each((point) => point.y),
    text: each((point) => asText(point.caption)),
    customdata: each((point) => asText(point.level)),
    mode: "lines+markers+text",
    textposition: each((point) => (point.caption_above ? "top right" : "bottom right")),
    textfont: { size: 11, color: series.color },
    cliponaxis: false,
    line: { color: series.color, width: 2.2, dash: series.dashed ? "6px,4px" : "solid" },
    marker: {
      size: 8,
      color: each((point) => (point.thin ? color("--card") : series.color)),
      line: { color: series.color, width: 1.5 },
    },
    hovertemplate: "%{customdata}: %{y:,.4~r}",
  };
}

function layer(series) {
  return {
    type: "bar",
    name: asText(series.name),
    x: series.points.map((point) => point.x),
    y: series.points.map((point) => point.y),
    width: 0.6,
    marker: { color: series.color },
    hovertemplate: "%{y:,.4~r} s",
    hoverlabel: { namelength: -1 },
  };
}

function layout(chart) {
  const axis = (text) => ({
    title: { text, standoff: 10 },
    gridcolor: color("--rule"),
    zerolinecolor: color("--muted"),
    automargin: true,
    ticklabelstandoff: 5,
    tickformat: ",~r",
  });
  const most = (name) => Math.max(...chart.series.flatMap((series) => series.points.map((point) => point[name])));
  const across = chart.x_ticks.length
    ? { type: chart.log_x ? "log" : "linear", tickvals: chart.x_ticks, zeroline: false }
    : { range: [0, 1.2 * most("x")] };
  const bars = { tickvals: chart.bars.map((_, index) => index), ticktext: chart.bars.map(asText), zeroline: false };
  const answer = { type: "line", x0: chart.answer_x, x1: chart.answer_x, yref: "paper", y0: 0, y1: 1 };
  return {
    xaxis: { ...axis(chart.x_title), ...(chart.bars.length ? bars : across) },
    yaxis: { ...axis(chart.y_title), range: chart.bars.length ? undefined : [0, 1.1 * most("y")] },
    barmode: "stack",
    shapes: chart.answer_x ? [{ ...answer, line: { color: color("--good"), dash: "dot", width: 1.5 } }] : [],
    showlegend: chart.series.length > 1,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    margin: { l: 56, r: 16, t: 28, b: 44 },
    font: { family: style.fontFamily, size: 12, color: color("--muted") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
  };
}

for (const chart of JSON.parse(document.getElementById("chart-data").textContent)) {
  if (chart.series.length) {
    const traces = chart.series.map(chart.bars.length ? layer : line);
    Plotly.newPlot(chart.slug, traces, layout(chart), { responsive: true, displayModeBar: false });
  }
}
