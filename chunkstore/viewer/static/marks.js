// The marked samples of a dataset, by their quoted ids. They live in the browser alone, and outlast reloads.

let place = null;
let marked = new Set();
let onChange = () => {};

function load() {
  try {
    marked = new Set(JSON.parse(localStorage.getItem(place)) ?? []);
  } catch {
    marked = new Set();
  }
  onChange();
}

export function openMarks(url, split, changed) {
  place = `chunkstore marks ${JSON.stringify([url, split])}`;
  onChange = changed;
  load();
}

// Another tab has marked something.
addEventListener("storage", (event) => event.key === place && load());

export const isMarked = (id) => marked.has(id);
export const markCount = () => marked.size;

/** Returns whether the browser has kept them for the next visit. */
export function setMarks(ids, state) {
  for (const id of ids) state ? marked.add(id) : marked.delete(id);
  onChange();
  try {
    localStorage.setItem(place, JSON.stringify([...marked]));
    return true;
  } catch {
    return false;
  }
}

/** The marked ids, in groups that fit an address. */
export function* markGroups() {
  let [group, length] = [[], 0];
  for (const id of marked) {
    if (length + id.length > 6000) {
      yield group;
      [group, length] = [[], 0];
    }
    group.push(id);
    length += id.length + 3;
  }
  yield group;
}

export const clearMarks = () => setMarks([...marked], false);

/** The ids' own bytes, one to a line. An id need not be UTF-8, so no text decoder may touch them. */
export function marksFile() {
  const lines = [...marked].map((id) => `${id}\n`).join("");
  const bytes = lines.replace(/%([0-9A-F]{2})/g, (_, hex) => String.fromCharCode(parseInt(hex, 16)));
  return new Blob([Uint8Array.from(bytes, (byte) => byte.charCodeAt(0))]);
}
