// The address after "#" says all that is shown. Controls only change the address, so links, reloads and the
// back button all work. The open sample is named by `id` and `row`, or by its position as `sample`.

import { query } from "./server.js";

const TEXTS = ["split", "view", "filter", "picture", "caption", "id", "sort", "descending", "overview"];
const NUMBERS = ["version", "start", "row", "sample"];
const LISTS = ["narrow", "show"];

export const NO_SAMPLE = { id: null, row: null, sample: null };
export const FIRST_PAGE = { ...NO_SAMPLE, start: null };
export const EVERYTHING = { ...FIRST_PAGE, filter: null, narrow: [] };

export function address() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const parts = {};
  for (const name of TEXTS) parts[name] = parameters.get(name) || null;
  for (const name of NUMBERS) parts[name] = /^\d{1,15}$/.test(parameters.get(name)) ? Number(parameters.get(name)) : null;
  for (const name of LISTS) parts[name] = parsedList(parameters.get(name));
  return parts;
}

function parsedList(text) {
  try {
    return [JSON.parse(text) ?? []].flat();
  } catch {
    return [text];
  }
}

export function link(changes) {
  const parts = { ...address(), ...changes };
  for (const name of LISTS) parts[name] = parts[name].length ? JSON.stringify(parts[name]) : null;
  return `#${query(parts)}`;
}

/** The address with one more narrowing, in place of any equal one. */
export function narrowedBy(narrowing) {
  const others = address().narrow.filter((each) => JSON.stringify(each) !== JSON.stringify(narrowing));
  return link({ ...FIRST_PAGE, narrow: [...others, narrowing] });
}

export const go = (changes) => location.assign(link(changes));
