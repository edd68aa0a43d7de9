// The server's answers as elements. Stored text only ever becomes a text node, never markup.

import { narrowedBy } from "./address.js";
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
  node.onerror = () => node.replaceWith(failure(`The browser cannot play this ${kind}. Download it from the sample.`));
  return node;
}

/** A link that narrows the filter. The address is made on each use, since the grid outlasts changes to it. */
function narrowing(className, text, narrow, ...children) {
  const node = element("a", { className, href: narrowedBy(narrow), title: `Show only ${text}` }, ...children);
  node.onclick = () => void (node.href = narrowedBy(narrow));
  return node;
}

const chat = (turns) =>
  box("chat", ...turns.map(([role, text]) => box("turn", element("b", {}, role), element("p", { dir: "auto" }, text))));

export function asMark(input, { markable, link, id }) {
  const title = markable ? "Mark (x)" : "This id cannot be written on a line. Use --where for this sample.";
  return Object.assign(input, { value: markable ? link.row : "", disabled: !markable, title, ariaLabel: `Mark ${id}` });
}

/** `href` opens the sample. Its number is shown only where that is its position in the dataset. */
export function card(dataset, sample, href, isNumbered) {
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
      box("heading", id, isNumbered && span("muted", `#${position}`)),
      sample.caption && element("p", { className: "caption", dir: "auto" }, sample.caption),
      sample.chat && chat(sample.chat),
      ...others,
      sample.error && failure(sample.error),
    ),
  );
  const values = (sample.values ?? []).map(({ name, text, narrow }) =>
    narrowing("shown", text, narrow, element("b", {}, name), " ", element("bdi", {}, text)),
  );
  // A video shows a frame only once a little of it has come.
  const isVideo = visual?.kind === "video";
  const media = visual && !pictured && player(visual.kind, `media?${where}${isVideo ? "#t=0.1" : ""}`, isVideo ? "metadata" : "none");
  const label = sample.label && narrowing("label", sample.label, sample.label_narrow, sample.label);
  const mark = asMark(element("input", { type: "checkbox", className: "mark" }), sample);
  const node = element("article", { className: pictured ? "card pictured" : "card" }, link, mark, ...values, label, media);
  node.dataset.position = position;
  return node;
}

function content({ kind, text, name, chat: turns }, where) {
  if (turns.length) {
    const source = element("details", {}, element("summary", {}, "JSON"), element("pre", {}, highlighted(text)));
    return box("", chat(turns), source);
  }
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
