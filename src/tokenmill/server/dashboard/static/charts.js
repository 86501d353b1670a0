// The panels over time. Each model has a strip of its own, with its own scale, so that none hides or flattens another.

import { showCaption } from "./caption.js";
import { emptyState, fill, find, h, shortName } from "./dom.js";
import { bytes, counted, instant, number, percent } from "./format.js";
import { colour, plot } from "./plot.js";

// A strip's lines, in the order of drawing. Where two are equal, the earlier shows through the gaps of the later.
// Where they are dots, the earlier shows around the later.
const STROKES = [
  { dash: "solid", css: "solid", dotPx: 12 },
  { dash: "7px,5px", css: "dashed", dotPx: 8 },
  { dash: "2px,5px", css: "dotted", dotPx: 4 },
];
const PERCENT_AXIS_ENDS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100];
const BRIEF_SHARE = 0.01; // a line shorter than this part of the range could not be seen, and is drawn as dots
const DAY_S = 86_400;

const formatPercent = (value) => percent(value == null ? null : value / 100);

const CHARTS = [
  {
    panel: "#kv-cache",
    lines: [
      { key: "gpu_kv_cache_percent", label: "GPU", tone: "blue", area: true },
      { key: "cpu_kv_cache_percent", label: "CPU", tone: "pink" },
    ],
    merged: "peak",
    format: formatPercent,
    // Ordinary traffic fills a percent or so of a large pool, which an axis up to 100% would show as nothing.
    axes: ([peak]) => ({ yaxis: percentAxis(PERCENT_AXIS_ENDS.find((end) => peak > 0 && end >= peak) ?? 100) }),
    note: ({ workload }) =>
      (workload.setups.some((setup) => setup.gpus > 0)
        ? "GPU: the pool on the card. CPU: the cache in host memory, and the swap pool."
        : "No GPU: “GPU” is the primary pool, in RAM; “CPU” the swap pool.") + " The axis follows the peak.",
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
    axes: ([left]) => ({ yaxis: { range: upTo(Math.max(2, left)), dtick: left <= 4 ? 1 : undefined } }),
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
    note: () => "Tokens per second. Left axis: generation. Right axis: prompt tokens not cached.",
  },
  {
    panel: "#gpu",
    lines: [
      { key: "gpu_utilization_percent", label: "Utilisation", tone: "blue", area: true },
      { key: "gpu_memory_percent", label: "Memory", tone: "violet" },
    ],
    isFor: ({ points }) => points.gpu_memory_total_bytes.some(Boolean),
    merged: "mean utilisation and peak memory",
    format: formatPercent,
    axes: () => ({ yaxis: percentAxis(100) }),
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
    const strips = stripsFor(chart, series);
    series.forEach((model, index) => {
      const traces = chart.lines.map((line, order) => trace(chart, line, STROKES[order], model.points, seconds));
      const peakOn = (axis) => Math.max(0, ...traces.flatMap(({ yaxis, y }) => (yaxis === axis ? y : [])));
      plot(strips[index].querySelector(".chart"), traces, { xaxis, ...chart.axes([peakOn(undefined), peakOn("y2")]) });
    });
    const merging = point_seconds > 1 ? `, ${chart.merged} per ${number(point_seconds)} s` : "";
    showCaption(chart.panel, stats, samples + merging, chart.note(stats, series));
  }
}

/**
 * Fills the legends from the newest of the samples in `latest`. The last point of a long range will not do, since it
 * holds the peak of many minutes. Without a sample, as when the server or the model is gone, a legend has no figure.
 */
export function showLatest(latest) {
  const series = latest?.series.map(withGpuMemoryPercent) ?? [];
  for (const { panel, lines, format = number } of CHARTS) {
    fill(`${panel} .moment`, series.length > 0 && `at ${instant(latest.window.end_unix)}`);
    for (const strip of find(panel).querySelectorAll(".strip")) {
      const points = series.find(({ model_name }) => model_name === strip.modelName)?.points;
      strip.querySelectorAll(".legend b").forEach((figure, line) => {
        figure.textContent = format(points?.[lines[line].key].at(-1));
      });
    }
  }
}

/** Keeps the strips while the models stay the same, so that Plotly need only redraw them. */
function stripsFor({ panel, lines }, series) {
  const holder = find(`${panel} .strips`);
  const [shown, names] = [[...holder.querySelectorAll(".strip")], series.map(({ model_name }) => model_name)];
  if (names.length && JSON.stringify(names) === JSON.stringify(shown.map((strip) => strip.modelName))) return shown;
  for (const strip of shown) Plotly.purge(strip.querySelector(".chart"));
  const strips = names.map((modelName) =>
    h("div.strip", { modelName }, legend(lines, names.length > 1 && modelName), h("div.chart")),
  );
  holder.replaceChildren(...(strips.length ? strips : [emptyState("No samples in this range.")]));
  return strips;
}

function legend(lines, modelName) {
  const entries = lines.map(({ label, tone }, order) =>
    h("span", h("i.stroke", { tone, style: { borderTopStyle: STROKES[order].css } }), label, h("b")),
  );
  return h("div.legend", modelName && shortName(modelName), entries);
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

/** Splits the points where the server was not running, so that the line breaks there. Gives lists of their indices. */
function runsOf({ start_unix, end_unix }) {
  const runs = [];
  end_unix.forEach((_, point) => {
    if (!point || start_unix[point] > end_unix[point - 1]) runs.push([]);
    runs.at(-1).push(point);
  });
  return runs;
}

function trace(chart, { key, label, tone, area, yaxis }, { dash, dotPx }, points, rangeS) {
  const [x, y, size] = [[], [], []];
  const add = (unix, value, px) => {
    x.push(toDate(unix));
    y.push(value);
    size.push(px);
  };
  for (const run of runsOf(points)) {
    if (x.length) add(points.start_unix[run[0]], null, 0);
    const isBrief = points.end_unix[run.at(-1)] - points.end_unix[run[0]] < BRIEF_SHARE * rangeS;
    for (const point of run) add(points.end_unix[point], points[key][point], isBrief ? dotPx : 0);
  }
  return {
    x,
    y,
    yaxis,
    name: label,
    mode: size.some(Boolean) ? "lines+markers" : "lines",
    line: { color: colour(tone), width: 1.8, dash, shape: chart.shape },
    marker: { size, opacity: 1, line: { width: 0 } },
    cliponaxis: false,
    fill: area && !y.includes(null) ? "tozeroy" : "none",
    fillcolor: `${colour(tone)}1f`,
  };
}

/** With room below zero, so that a line at zero is drawn whole and apart from the time axis. */
const upTo = (peak) => [-0.04 * peak, 1.06 * peak];

const percentAxis = (end) => ({ range: upTo(end), dtick: end / 2, ticksuffix: "%", hoverformat: ".3~r" });

function rateAxis(peak, tone) {
  return {
    range: upTo(Math.max(10, peak)),
    tickformat: "~s",
    hoverformat: ",.1f",
    tickfont: { color: colour(tone) },
  };
}

const toDate = (unix) => new Date(unix * 1000);
