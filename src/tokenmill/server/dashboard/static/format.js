// Numbers and times as people read them.

const NOTHING = "–";
const whole = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const threeDigits = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const timeOfDay = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const dayOfYear = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

export const number = (value) => (value == null ? NOTHING : (value >= 100 ? whole : threeDigits).format(value));
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function percent(share) {
  if (share == null) return NOTHING;
  return share > 0 && share < 0.001 ? "<0.1%" : `${number(Math.round(share * 1000) / 10)}%`;
}

export function duration(ms) {
  if (ms == null) return NOTHING;
  if (ms > 0 && ms < 0.0995) return `${number(Math.round(ms * 10_000) / 10)} µs`; // as many ops take
  return ms < 999.5 ? `${number(Math.round(ms * 100) / 100)} ms` : `${number(ms / 1000)} s`;
}

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(count || 1) / 10));
  return `${number(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** In the browser's time zone, with the day unless it is today. */
export function instant(unix) {
  const date = new Date(unix * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return (isToday ? "" : `${dayOfYear.format(date)} `) + timeOfDay.format(date);
}
