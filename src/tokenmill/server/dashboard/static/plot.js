// Plotly, in the page's theme.

const CONFIG = { displayModeBar: false, responsive: true };

export const colour = (tone) => getComputedStyle(document.documentElement).getPropertyValue(`--${tone}`).trim();

/** Plotly reads tags such as links in its labels, so no text from the server may go into one. */
export function plot(element, traces, { xaxis, yaxis, yaxis2 }) {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("muted") };
  const axis = { fixedrange: true, zeroline: false, gridcolor: colour("line"), linecolor: colour("line"), nticks: 6 };
  const valueAxis = { ...axis, rangemode: "tozero", ticklabelstandoff: 4, nticks: 5 };
  const layout = {
    font,
    margin: { t: 8, r: yaxis2 ? 40 : 12, b: 22, l: 46 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("panel"), bordercolor: colour("line"), font: { ...font, color: colour("text") } },
    xaxis: { ...axis, showgrid: false, showline: true, tickangle: 0, spikethickness: -1, ...xaxis },
    yaxis: { ...valueAxis, ...yaxis },
  };
  if (yaxis2)
    layout.yaxis2 = { ...valueAxis, overlaying: "y", side: "right", showgrid: false, tickmode: "auto", ...yaxis2 };
  Plotly.react(element, traces, layout, CONFIG);
}
