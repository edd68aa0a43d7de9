// Requests to the server that served this page.

/** Parameters as a query string, without those that are unset. */
export function query(parameters) {
  return new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null)).toString();
}

/** The JSON at an address. Throws an Error with the server's own message. */
export async function get(address, signal) {
  let response;
  try {
    response = await fetch(address, { signal });
  } catch {
    throw new Error("The server does not answer. Is chunkstore view still running?");
  }
  if (!response.ok) throw new Error((await response.json()).error);
  return response.json();
}

export function api(name, parameters, signal) {
  return get(`api/${name}?${query(parameters)}`, signal);
}
