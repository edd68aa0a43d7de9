// The marked samples of a dataset. They live in the browser alone, and outlast reloads and commits.
// A mark is a row number, since an id may be shared, or pass to another sample.

import { api } from "./server.js";

const IN_AN_ADDRESS = 3000;

let dataset = null;
let place = null;
let marked = new Set();
// Marks of samples that only other versions have. They are kept, but not counted.
let absent = new Set();
let onChange = () => {};

function load() {
  try {
    marked = new Set(JSON.parse(localStorage.getItem(place)) ?? []);
  } catch {
    marked = new Set();
  }
  onChange();
  // A download asks again, and reports a failure.
  markedView().catch(() => {});
}

/** Row numbers mean the same only within a lineage, and another dataset may come to the same URL. */
export function openMarks(opened, changed) {
  dataset = opened;
  place = `chunkstore marks ${JSON.stringify([opened.url, opened.split, opened.lineage])}`;
  absent = new Set();
  onChange = changed;
  load();
}

// Another tab has marked something.
addEventListener("storage", (event) => event.key === place && load());

export const isMarked = (row) => marked.has(row);
export const markCount = () => [...marked].filter((row) => !absent.has(row)).length;

/** Returns whether the browser has kept them for the next visit. */
export function setMarks(rows, state) {
  for (const row of rows) state ? marked.add(row) : marked.delete(row);
  onChange();
  try {
    localStorage.setItem(place, JSON.stringify([...marked]));
    return true;
  } catch {
    return false;
  }
}

export const clearMarks = () => setMarks([...marked], false);

/** The server's view of the marked samples that this version has. */
export async function markedView() {
  const [{ token }, lacking, rows] = [dataset, absent, [...marked]];
  let view = null;
  for (let start = 0; start < rows.length; start += IN_AN_ADDRESS) {
    const group = `[${rows.slice(start, start + IN_AN_ADDRESS)}]`;
    view = await api("marked", { dataset: token, earlier: view?.token, rows: group });
    for (const row of view.absent) lacking.add(String(row));
  }
  onChange();
  return view;
}
