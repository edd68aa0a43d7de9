// The server's answers as elements. Stored text only ever becomes a text node, never markup.

import { api, get, query } from "./server.js";

export const number = (value) => value.toLocaleString("en-US");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

const box = (className, ...children) => element("div", { className }, ...children);
const span = (className, text) => element("span", { className }, text);
export const failure = (message) => element("p", { className: "error" }, message);

const JSON_TOKEN = /("(?:[^"\\\n]|\\.)*")(:?)|-?\d[\d.eE+-]*|true|false|null/g;

/** Formatted JSON as coloured pieces. */
export function highlighted(text) {
  const pieces = document.createDocumentFragment();
  let end = 0;
  for (const match of text.matchAll(JSON_TOKEN)) {
    const kind = match[2] ? "key" : match[1] ? "string" : "literal";
    pieces.append(text.slice(end, match.index), span(kind, match[0]));
    end = match.index + match[0].length;
  }
  pieces.append(text.slice(end));
  return pieces;
}

function picture(src, alt) {
  const image = element("img", { src, alt, decoding: "async" });
  image.onload = () => image.classList.toggle("pixels", image.naturalWidth <= 64);
  // An image element does not tell why it failed, but the server does.
  image.onerror = () =>
    get(src).catch((error) =>
      image.replaceWith(failure(error instanceof SyntaxError ? "The browser cannot show this image." : error.message)),
    );
  return image;
}

function player(kind, src, preload) {
  const node = element(kind, { src, preload, controls: true });
  node.onerror = () => node.replaceWith(failure(`The browser cannot play this ${kind}.`));
  return node;
}

function label(text, href) {
  if (!href) return element("span", { className: "label", title: text }, text);
  return element("a", { className: "label", href, title: `Show only ${text}` }, text);
}

/** `href` opens the sample, and `labelHref` filters by its label. */
export function card(dataset, sample, href, labelHref) {
  const { position, visual } = sample;
  const where = visual && query({ dataset, position, field: visual.field });
  const pictured = visual?.kind === "image";
  const others = (sample.others ?? []).map(([name, line]) => box("other", element("b", {}, name), " ", line));
  const id = element("span", { className: "id", title: sample.id }, element("bdi", { dir: "ltr" }, sample.id));
  const link = element(
    "a",
    { className: "open", href },
    pictured && box("thumbnail", picture(`thumbnail?${where}`, "")),
    box(
      "words",
      box("heading", id, span("muted", `#${position}`)),
      sample.caption && element("p", { className: "caption", dir: "auto" }, sample.caption),
      ...others,
      sample.error && failure(sample.error),
    ),
  );
  const media = visual && !pictured && player(visual.kind, `media?${where}`, "none");
  const tag = sample.label && label(sample.label, labelHref);
  const node = element("article", { className: pictured ? "card pictured" : "card" }, link, tag, media);
  node.dataset.position = position;
  return node;
}

function content({ kind, text, name }, where) {
  if (kind === "image") return box("picture", picture(`picture?${where}`, name));
  if (kind === "audio" || kind === "video") return player(kind, `media?${where}`, "metadata");
  if (kind === "error") return failure(text);
  if (kind === "json") return element("pre", {}, highlighted(text));
  return text && element("pre", { className: kind, dir: "auto" }, text);
}

/** A button that lists all of an array, in place of its edges. */
function allNumbers(count, parameters) {
  const button = element("button", {}, `Show all ${number(count)} values`);
  button.onclick = async () => {
    try {
      const { text } = await api("numbers", parameters);
      button.parentElement.querySelector("pre")?.remove();
      button.replaceWith(element("pre", { className: "array" }, text));
    } catch (error) {
      button.replaceWith(failure(error.message));
    }
  };
  return button;
}

/** A sample's fields: pictures and video in one column, the rest in another. */
export function sampleColumns(dataset, { position, fields }) {
  const [visuals, rest] = [box("visuals"), box("rest")];
  for (const value of fields) {
    const parameters = { dataset, position, field: value.field };
    const where = query(parameters);
    const heading = box(
      "heading",
      element("h3", {}, value.name),
      span("muted", [value.note, value.size].filter(Boolean).join(" · ")),
      element("a", { href: `download?${where}`, download: "" }, "Download"),
    );
    const column = value.kind === "image" || value.kind === "video" ? visuals : rest;
    const more = value.numbers && allNumbers(value.numbers, parameters);
    column.append(element("section", {}, heading, content(value, where), more));
  }
  if (!fields.length) rest.append(span("muted", "This sample has an id and no fields."));
  return [visuals, rest].filter((column) => column.hasChildNodes());
}

export function fieldItem(field, largest) {
  const share = box("share");
  share.style.width = `${(100 * field.bytes) / (largest || 1)}%`;
  return element(
    "li",
    { title: `Stored: ${field.stored}` },
    box("heading", element("b", {}, field.field), span("", field.size)),
    box("track", share),
    box("muted", [field.type, `${field.values} × ${field.mean || "0 B"}`].join(" · ")),
  );
}

export function versionItem(info, href, current) {
  const time = new Date(info.time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return element(
    "a",
    { href, className: current ? "current" : "" },
    element("b", {}, String(info.version)),
    box("", box("", info.message || info.operation), box("muted", `${info.operation} · ${time}`)),
    span("muted", counted(info.samples, "sample")),
  );
}
