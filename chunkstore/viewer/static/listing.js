// From a dataset to the samples that the grid lists: the filter, then each narrowing, then the order.

import { query } from "./server.js";

/** The requests that the address stands for. */
export function stepsOf({ filter, narrow, sort, descending }) {
  return [
    ...(filter ? [{ name: "filter", parameters: { text: filter } }] : []),
    ...narrow.map((each) => ({ name: "narrow", parameters: { narrow: JSON.stringify(each) } })),
    ...(sort ? [{ name: "sort", parameters: { column: sort, descending: descending ? 1 : null } }] : []),
  ];
}

/**
 * The steps with their results. Those of `earlier` that asked the same are used again.
 * If a filter is all there is, `onFirst` may get its first matches while the rest are still looked for.
 */
export async function listing(dataset, steps, earlier, ask, first, onFirst) {
  const done = [];
  for (const { name, parameters } of steps) {
    const request = { dataset: done.at(-1)?.result.token ?? dataset.token, ...parameters };
    const key = `${name}?${query(request)}`;
    let result = earlier.find((step) => step.key === key)?.result;
    if (!result && name === "filter" && steps.length === 1 && first) {
      result = await ask(name, { ...request, first });
      if (result.is_partial) await onFirst(result);
    }
    if (!result || result.is_partial) result = await ask(name, request);
    done.push({ name, key, result });
  }
  return done;
}
