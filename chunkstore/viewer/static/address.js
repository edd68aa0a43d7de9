// The address after "#" says all that is shown. Controls only change the address, so links, reloads and the
// back button all work. The open sample is named by `id` and `row`, or by its position as `sample`.

import { query } from "./server.js";

const TEXTS = ["split", "view", "filter", "picture", "caption", "id"];
const NUMBERS = ["version", "start", "row", "sample"];

export const NO_SAMPLE = { id: null, row: null, sample: null };
export const FIRST_PAGE = { ...NO_SAMPLE, start: null };

export function address() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const parts = {};
  for (const name of TEXTS) parts[name] = parameters.get(name) || null;
  for (const name of NUMBERS) parts[name] = /^\d{1,15}$/.test(parameters.get(name)) ? Number(parameters.get(name)) : null;
  return parts;
}

export const link = (changes) => `#${query({ ...address(), ...changes })}`;
export const go = (changes) => location.assign(link(changes));
