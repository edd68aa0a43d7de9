// Requests to the server that served this page.

/** Parameters as a query string, without those that are unset. */
export function query(parameters) {
  return new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null)).toString();
}

/** Throws an Error with the server's own message. */
export async function request(address, signal) {
  let response;
  try {
    response = await fetch(address, { signal });
  } catch {
    throw new Error("The server does not answer. Is chunkstore view still running?");
  }
  if (!response.ok) {
    const isJson = response.headers.get("Content-Type") === "application/json";
    throw new Error(isJson ? (await response.json()).error : await response.text());
  }
  return response;
}

export const get = async (address, signal) => (await request(address, signal)).json();

/** The records of an answer in JSON Lines, as they come. */
export async function* records(name, parameters, signal) {
  const response = await request(`api/${name}?${query(parameters)}`, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const record of lines.map((line) => JSON.parse(line))) {
      if (record.error) throw new Error(record.error);
      yield record;
    }
  }
}

export function api(name, parameters, signal) {
  return get(`api/${name}?${query(parameters)}`, signal);
}
