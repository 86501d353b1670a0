// The panels over time. A colour stands for a quantity, and a kind of line for a model.

import { showCaption } from "./caption.js";
import { fill, find, h, shortName } from "./dom.js";
import { bytes, counted, number, percent } from "./format.js";
import { asLabel, colour, plot } from "./plot.js";

const DASHES = [
  ["solid", "solid"],
  ["dot", "dotted"],
  ["dash", "dashed"],
]; // in plotly's words, and in CSS's
const DAY_S = 86_400;

const PERCENTAGES = {
  format: (value) => percent(value === null ? null : value / 100),
  axes: () => ({ yaxis: { range: [0, 104], dtick: 25, ticksuffix: "%" } }),
};

const CHARTS = [
  {
    panel: "#kv-cache",
    lines: [
      { key: "gpu_kv_cache_percent", label: "GPU", tone: "blue", area: true },
      { key: "cpu_kv_cache_percent", label: "CPU", tone: "pink" },
    ],
    merged: "peak",
    ...PERCENTAGES,
    note: ({ workload }) =>
      workload.setups.some((setup) => setup.gpus > 0)
        ? "GPU: the pool on the card. CPU: the cache in host memory, and the swap pool."
        : "No GPU: “GPU” is the primary pool, in RAM; “CPU” the swap pool.",
  },
  {
    panel: "#processing",
    lines: [
      { key: "running", label: "Running", tone: "blue", area: true },
      { key: "pending", label: "Pending", tone: "amber" },
      { key: "swapped", label: "Swapped", tone: "pink" },
    ],
    merged: "peak",
    shape: "vh",
    axes: ([left]) => ({ yaxis: { range: [0, Math.max(4, left) * 1.08], dtick: left <= 5 ? 1 : undefined } }),
    note: () => "Pending: waiting for a place. Swapped: in the swap pool.",
  },
  {
    panel: "#throughput",
    lines: [
      { key: "generation_tokens_per_s", label: "Generation", tone: "blue", area: true },
      { key: "prompt_tokens_per_s", label: "Prompt", tone: "teal", yaxis: "y2" },
    ],
    merged: "mean",
    axes: ([left, right]) => ({ yaxis: rateAxis(left, "blue"), yaxis2: rateAxis(right, "teal") }),
    note: () => "Left axis: generation. Right axis: prompt tokens not cached.",
  },
  {
    panel: "#gpu",
    lines: [
      { key: "gpu_utilization_percent", label: "Utilisation", tone: "blue", area: true },
      { key: "gpu_memory_percent", label: "Memory", tone: "violet" },
    ],
    isFor: ({ points }) => points.gpu_memory_total_bytes.some(Boolean),
    merged: "mean utilisation and peak memory",
    ...PERCENTAGES,
    note: (_, series) => `Memory of all processes on the cards: ${series.map(lastGpuMemory).join(", ")}.`,
  },
];

export function showCharts(stats, history) {
  const { point_seconds } = history;
  const { start_unix, end_unix, seconds } = stats.window;
  const xaxis = {
    type: "date",
    range: [toDate(start_unix), toDate(end_unix)],
    tickformat: seconds > DAY_S ? "%b %-d" : seconds > 240 ? "%H:%M" : "%H:%M:%S",
    hoverformat: "%b %-d %H:%M:%S",
  };
  const samples = counted(
    history.series.flatMap(({ points }) => points.samples).reduce((a, b) => a + b, 0),
    "sample",
  );
  for (const chart of CHARTS) {
    const series = history.series.filter(chart.isFor ?? Boolean).map(withGpuMemoryPercent);
    find(chart.panel).hidden = Boolean(chart.isFor) && !series.length;
    if (find(chart.panel).hidden) continue;
    const traces = series.flatMap((model, index) =>
      chart.lines.map((line) => trace(chart, line, model, index, series)),
    );
    const peaks = [undefined, "y2"].map((axis) => Math.max(0, ...traces.flatMap((t) => (t.yaxis === axis ? t.y : []))));
    const message = series.length ? null : "No samples in this range";
    fill(
      `${chart.panel} .legends`,
      series.map((model, index) => legend(chart, model, index, series)),
    );
    plot(find(`${chart.panel} .chart`), traces, { xaxis, message, ...chart.axes(peaks) });
    const merging = point_seconds > 1 ? `, ${chart.merged} per ${number(point_seconds)} s` : "";
    showCaption(chart.panel, stats, samples + merging, chart.note(stats, series));
  }
}

function withGpuMemoryPercent(model) {
  const { gpu_memory_used_bytes: used, gpu_memory_total_bytes: totals } = model.points;
  const gpu_memory_percent = totals.map((total, point) => total && (100 * used[point]) / total);
  return { ...model, points: { ...model.points, gpu_memory_percent } };
}

function lastGpuMemory({ points }) {
  const last = (key) => bytes(points[key].findLast(Boolean));
  return `${last("gpu_memory_used_bytes")} of ${last("gpu_memory_total_bytes")}`;
}

function trace(chart, { key, label, tone, area, yaxis }, { model_name, points }, index, series) {
  const x = [];
  const y = [];
  points.end_unix.forEach((end, point) => {
    if (point && points.start_unix[point] > points.end_unix[point - 1]) {
      x.push(toDate(points.start_unix[point]));
      y.push(null); // the server was not running, so the line breaks
    }
    x.push(toDate(end));
    y.push(points[key][point]);
  });
  const isAlone = series.length === 1;
  return {
    x,
    y,
    yaxis,
    name: isAlone ? label : `${label}, ${asLabel(model_name)}`,
    mode: x.length > 1 ? "lines" : "markers",
    line: { color: colour(tone), width: 1.6, dash: DASHES[index % DASHES.length][0], shape: chart.shape },
    fill: area && isAlone && !y.includes(null) ? "tozeroy" : "none",
    fillcolor: `${colour(tone)}1f`,
    hoverlabel: { namelength: -1 },
  };
}

/** Each line's name, with its last value. */
function legend({ lines, format = number }, { model_name, points }, index, series) {
  const style = { borderTopStyle: DASHES[index % DASHES.length][1] };
  return h(
    "div.legend",
    series.length > 1 && shortName(model_name),
    lines.map(({ key, label, tone }) =>
      h("span", h("i.stroke", { tone, style }), label, h("b", format(points[key].at(-1)))),
    ),
  );
}

function rateAxis(peak, tone) {
  return {
    range: [0, Math.max(10, peak) * 1.08],
    tickformat: "~s",
    hoverformat: ",.1f",
    tickfont: { color: colour(tone) },
  };
}

const toDate = (unix) => new Date(unix * 1000);
