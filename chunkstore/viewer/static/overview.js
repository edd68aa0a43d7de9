// The overview of one column, which fills in while the grid stays usable.

import { counted, element, failure, number } from "./render.js";
import { records } from "./server.js";

const box = (className, ...children) => element("div", { className }, ...children);
let running = new AbortController();
let key = null;

function percent(count, all) {
  const share = (100 * count) / (all || 1);
  if (count && share < 0.1) return "<0.1%";
  return count < all && share > 99.9 ? ">99.9%" : `${+share.toFixed(1)}%`;
}

function rows(items, read, linkTo) {
  const most = Math.max(1, ...items.map((item) => item.count));
  return items.map(({ text, count, narrow }) => {
    const bar = box("share");
    bar.style.width = `${(100 * count) / most}%`;
    return element(
      "a",
      { className: "value", href: linkTo(narrow), title: text },
      element("bdi", {}, text),
      box("track", bar),
      element("span", { className: "muted" }, `${number(count)} · ${percent(count, read)}`),
    );
  });
}

function histogram(bars, read, linkTo) {
  const most = Math.max(1, ...bars.map((bar) => bar.count));
  const columns = bars.map(({ text, count, narrow }) => {
    const title = `${text}: ${number(count)} (${percent(count, read)})`;
    const bar = box(count ? "filled" : "");
    bar.style.height = `${(100 * count) / most}%`;
    return element("a", { href: linkTo(narrow), title, ariaLabel: title }, bar);
  });
  const ends = [bars[0], bars.at(-1)].map((bar) => element("span", {}, bar.text));
  return box("chart", box("histogram", ...columns), box("heading muted", ...ends));
}

function content({ read, samples, bars, values, other_values, absent, facts }, linkTo) {
  const basis = read < samples ? `From a random sample of ${number(read)} of ${counted(samples, "sample")}` : `All ${counted(samples, "sample")}`;
  const more = other_values ? [`${counted(other_values, "more value")} not listed`] : [];
  return [
    element("p", { className: "muted basis" }, [basis, ...facts, ...more].join(" · ")),
    bars.length ? histogram(bars, read, linkTo) : "",
    box("values", ...rows([...values, ...absent], read, linkTo)),
  ];
}

/** `linkTo` gives the address that narrows the filter by a bar. */
export async function showOverview(panel, dataset, column, linkTo) {
  const [body, progress] = [panel.querySelector(".body"), panel.querySelector("progress")];
  const wanted = column && JSON.stringify([dataset, column]);
  if (wanted === key) return;
  key = wanted;
  running.abort();
  running = new AbortController();
  const { signal } = running;
  panel.hidden = !column;
  if (!column) return;
  panel.querySelector("h2").textContent = column;
  body.replaceChildren();
  Object.assign(progress, { hidden: false, value: 0 });
  // The address may have changed between the drawing of a bar and the click on it.
  const narrowings = new Map();
  const remember = (narrow) => {
    const href = linkTo(narrow);
    narrowings.set(href, narrow);
    return href;
  };
  body.onclick = (event) => {
    const anchor = event.target.closest("a");
    if (!anchor) return;
    event.preventDefault();
    location.assign(linkTo(narrowings.get(anchor.getAttribute("href"))));
  };
  try {
    for await (const record of records("overview", { dataset, column }, signal)) {
      progress.value = record.progress;
      if (record.values) body.replaceChildren(...content(record, remember));
    }
    if (progress.value < 1) throw new Error("The server stopped before the overview was whole.");
  } catch (error) {
    if (signal.aborted) return;
    key = undefined;
    body.replaceChildren(failure(error.message));
  }
  progress.hidden = true;
}
