// Lays out the data of data.py. Text enters the page only through `append` and `textContent`, never as markup.

const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent);
const { check, dtype } = data;
const isRefused = check.status !== "passed" && !data.output;

// As in the terminal, and as a flag takes it: a name must not hide or reorder the text around it.
function printable(text) {
  return text.replace(/[\p{C}\p{Zl}\p{Zp}]/gu, (char) => {
    const hex = char.codePointAt(0).toString(16);
    const [mark, digits] = hex.length > 4 ? ["U", 8] : hex.length > 2 ? ["u", 4] : ["x", 2];
    return `\\${{ "\n": "n", "\r": "r", "\t": "t" }[char] ?? mark + hex.padStart(digits, "0")}`;
  });
}

const count = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const errorText = (error) => (error === null ? "not finite, or another shape" : error.toExponential(1));
const rounded = (number) => Number(number.toPrecision(3));
const short = (number) =>
  number && Math.abs(Math.log10(Math.abs(number))) > 3 ? number.toExponential(2) : String(rounded(number));

function percent(share) {
  if (share > 0 && share < 0.001) return "< 0.1%";
  return share < 1 && share > 0.999 ? "> 99.9%" : `${rounded(100 * share)}%`;
}

function size(bytes) {
  const [unit, factor] = [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]].find((each) => bytes >= each[1]) ?? ["B", 1];
  return `${rounded(bytes / factor)} ${unit}`;
}

function el(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  for (const child of children.flat()) element.append(typeof child === "string" ? printable(child) : child);
  return element;
}

const code = (text) => el("code", "", text);
const opType = (op) => op.split(".").at(-1);
// So that a line breaks after an op's domain, and not inside its name.
const breakable = (text) => text && text.split(/(?<=[a-z]\.)(?=[A-Z])/).flatMap((part, index) => (index ? [el("wbr", ""), part] : part));
const lines = (texts, className = "") => texts.filter(Boolean).map((text) => el("div", className, text));
const say = (section, text) => $(section).append(el("p", "empty", text));

// A Cast's result, or a fused op's, is named after the tensor that it stands for.
const results = [
  ...data.nodes.map((node) => ({ name: node.output, node })),
  ...data.nodes.flatMap((node) => node.other_outputs.map((name) => ({ name, node }))),
];
const makerOf = (tensor) =>
  results.filter(({ name }) => tensor?.startsWith(name)).sort((a, b) => b.name.length - a.name.length)[0]?.node;

const addressOf = (tensor) => `#node=${encodeURIComponent(tensor)}`;

function link(tensor) {
  function onclick(event) {
    event.preventDefault();
    visit(tensor);
  }
  return Object.assign(el("a", "", code(tensor)), { href: addressOf(tensor), onclick });
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = JSON.stringify(keyOf(item));
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return [...groups.values()];
}

function folded(label, names) {
  const details = el("details", "", el("summary", "quiet", label));
  details.addEventListener("toggle", () => details.append(el("div", "", names.map(code))), { once: true });
  return details;
}

// Only one page of rows is in the document at a time. Returns what sets the rows, and what tells the page shown.
function table(section, headings, cells, pageSize) {
  const [body, status] = [el("tbody", ""), Object.assign(el("span", "quiet status"), { role: "status" })];
  const [previous, next] = ["Previous", "Next"].map((label) => el("button", "", label));
  const head = el("thead", "", el("tr", "", headings.map((each) => el("th", "", each))));
  const grid = el("table", "", head, body);
  // The buttons stay above the rows, so that turning a page never moves them from under the focus.
  $(section).append(el("div", "controls pager", status, previous, next), grid);
  function cell(content, index) {
    const element = el("td", "", content);
    if (element.textContent) element.dataset.label = headings[index];
    return element;
  }
  let shown = [[], 0];
  function show(rows, start = 0) {
    const end = Math.min(start + pageSize, rows.length);
    shown = [rows, start];
    body.replaceChildren(...rows.slice(start, end).map((row) => el("tr", "", cells(row).map(cell))));
    previous.hidden = next.hidden = rows.length <= pageSize;
    const position = next.hidden ? "" : `${count(start + 1)} to ${count(end)} of ${count(rows.length)}`;
    status.textContent = rows.length ? position : "Nothing matches.";
    for (const [button, to] of [[previous, start - pageSize], [next, start + pageSize]]) {
      // A disabled button would lose the focus.
      const isEnd = to < 0 || to >= rows.length;
      button.setAttribute("aria-disabled", isEnd);
      button.onclick = () => {
        if (isEnd) return;
        show(rows, to);
        if (grid.getBoundingClientRect().top < 0) grid.scrollIntoView();
      };
    }
  }
  return { show, shown: () => shown };
}

function shape(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

// A log plot of points {index, value, kind, tensor, text, from?, isAside?}. Each index has one point that is no aside.
// Zero lies on the floor and Infinity on the ceiling.
// Each kind is one path, so the size of the model costs no elements. It is drawn in pixels, so its text never shrinks.
function plot(section, points, limits, legend) {
  const [height, left, top, bottom] = [250, 42, 14, 226];
  // A loose bound would flatten the plot, so one that is far past the limits lies on the ceiling.
  const farthest = 1e3 * points.reduce((most, each) => (each.kind === "bound" ? most : Math.max(most, each.value)), 65504);
  const powers = points.filter((each) => each.value <= farthest).map((each) => Math.log10(each.value)).filter(Number.isFinite).sort((a, b) => a - b);
  const ends = powers.length ? [powers[0], powers.at(-1)] : [-3];
  // bf16's limits would flatten the plot.
  const near = limits.filter((each) => ends.some((end) => Math.abs(Math.log10(each.value) - end) < 12));
  ends.push(...near.map((each) => Math.log10(each.value)));
  const [floor, ceiling] = [Math.floor(Math.min(...ends) - 0.2), Math.ceil(Math.max(...ends) + 0.2)];
  const total = points.at(-1).index + 1;
  const kinds = Object.keys(legend).filter((kind) => points.some((each) => each.kind === kind));
  const stops = points.filter((each) => !each.isAside);
  const stopAt = (tensor) => stops.find((each) => each.tensor === tensor);
  const bad = stopAt(check.first_bad_tensor) ?? stopAt(makerOf(check.first_bad_tensor)?.output);
  let [right, current] = [0, null];
  const x = (index) => left + ((right - left) * (index + 0.5)) / total;
  const y = (value) => bottom - (bottom - top) * Math.min(1, Math.max(0, (Math.log10(value) - floor) / (ceiling - floor)));

  const title = `${$(`${section} h2`).textContent}. Arrow keys read each tensor, and Enter finds its node.`;
  const svg = shape("svg", { height, tabindex: 0, role: "application", "aria-label": title });
  const ring = shape("circle", { class: "ring" });
  const far = limits.filter((each) => !near.includes(each)).map((each) => each.text);
  const hint = "Point at a dot, or use ← →, and ↑ for the highest. Click or Enter finds its node.";
  const readout = el("div", "readout quiet", lines([hint, far.length && `Off the plot: ${far.join("; ")}.`]));
  readout.setAttribute("aria-live", "polite");
  $(section).append(el("div", "legend", kinds.map((kind) => el("span", kind, legend[kind]))), svg, readout);

  function select(point) {
    current = point;
    for (const [name, value] of Object.entries({ cx: x(point.index), cy: y(point.value), r: 6 })) ring.setAttribute(name, value);
    readout.replaceChildren(...lines([code(point.tensor), point.text]));
  }

  function draw() {
    if (right === svg.getBoundingClientRect().width - 4) return;
    right = svg.getBoundingClientRect().width - 4;
    svg.replaceChildren();
    const level = (value, kind) => svg.append(shape("path", { class: kind, d: `M${left},${y(value)}H${right}` }));
    const label = (text, x, y, kind, anchor) => svg.append(shape("text", { x, y, class: kind, "text-anchor": anchor }, text));
    for (let power = floor; power <= ceiling; power += Math.ceil((ceiling - floor) / 8)) {
      level(10 ** power, "grid");
      label(`1e${power}`, left - 6, y(10 ** power) + 4, "quiet", "end");
    }
    label("inputs", left, height - 5, "quiet", "start");
    label(counted(total, "tensor") + (right > 400 ? ", in graph order" : ""), (left + right) / 2, height - 5, "quiet", "middle");
    label("outputs", right, height - 5, "quiet", "end");
    const at = (point) => `M${x(point.index)},${y(point.value)}`;
    const shifts = points.filter((each) => each.from).map((each) => `${at(each)}V${y(each.from)}`);
    svg.append(shape("path", { class: "shift", d: shifts.join("") }));
    for (const kind of kinds) {
      const d = points.filter((each) => each.kind === kind).map((each) => `${at(each)}h0`).join("");
      svg.append(shape("path", { class: `dots ${kind}`, "stroke-width": total > 2 * right ? 2.5 : 4.5, d }));
    }
    for (const limit of near) {
      level(limit.value, "limit");
      label(limit.text, left + 4, y(limit.value) - 5, "limit", "start");
    }
    if (bad) {
      const side = bad.index < total / 2 ? 1 : -1;
      svg.append(shape("circle", { class: "first-bad", cx: x(bad.index), cy: y(bad.value), r: 7 }));
      label("first bad tensor", x(bad.index) + 4 * side, y(bad.value) + (y(bad.value) > bottom - 30 ? -14 : 22), "first-bad", side > 0 ? "start" : "end");
    }
    svg.append(ring);
    if (current) select(current);
  }
  draw();
  new ResizeObserver(draw).observe(svg);

  function nearest(event) {
    const box = svg.getBoundingClientRect();
    const distance = (point) => Math.hypot(box.x + x(point.index) - event.clientX, box.y + y(point.value) - event.clientY);
    return points.reduce((best, each) => (distance(each) < distance(best) ? each : best));
  }
  svg.onpointermove = (event) => select(nearest(event));
  svg.onclick = (event) => {
    select(nearest(event));
    visit(current.tensor);
  };
  svg.onkeydown = (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const [here, leap] = [current?.index ?? -1, Math.ceil(total / 10)];
    const reach = (point) => Math.max(point.value, point.from ?? 0);
    const extreme = (isBeyond) => stops.reduce((best, each) => (isBeyond(reach(each), reach(best)) ? each : best)).index;
    const moves = {
      ArrowRight: here + 1, ArrowLeft: here - 1, PageDown: here + leap, PageUp: here - leap, Home: 0, End: total,
      ArrowUp: extreme((a, b) => a > b), ArrowDown: extreme((a, b) => a < b),
    };
    if (event.key === "Enter" && current) visit(current.tensor);
    else if (event.key in moves) select(stops[Math.min(total - 1, Math.max(0, moves[event.key]))]);
    else return;
    event.preventDefault();
  };
}

function showVerdict() {
  $("h1").textContent = printable(data.model || "Model");
  document.title = `${$("h1").textContent}: amp-convert report`;
  $("#about").textContent = `${dtype} for ${data.target}, by amp-convert ${data.version}`;
  const result = Object.keys(check.errors).length ? `error ${errorText(check.error)}` : check.why;
  const [worst] = Object.entries(check.errors).find(([name, error]) => error === check.error && !check.chaotic.includes(name)) ?? [];
  const titles = { passed: `Passed: ${result}`, failed: `Failed: ${result}`, unchecked: `Unchecked: ${check.why}` };
  const texts = check.status === "unchecked" ? check.missing.slice(1).map((text) => `Also, ${text}.`) : [];
  if (isRefused) texts.unshift(el("b", "", "No model was written."));
  else if (check.status === "failed") texts.unshift(el("b", "", "The model was written all the same, to ", code(data.output), "."));
  // In the words of the command's own message.
  const miss = check.error === null ? "is not finite or has another shape" : `is off by ${Number(check.error.toPrecision(2))}`;
  if (check.status === "failed" && worst !== undefined) texts.push(["Output ", code(worst), ` ${miss}.`]);
  if (check.measured_on) texts.push(`Tolerance ${check.tolerance}, on ${check.measured_on}.`);
  // Of the worst output. Rounded down, so that only full agreement shows as such.
  const worst = (figures) => Object.entries(figures).sort((a, b) => a[1] - b[1]).slice(0, 1);
  for (const [name, least] of worst(check.cosine)) texts.push([`Agreement: cosine at least ${(Math.floor(least * 1e6) / 1e6).toFixed(6)} for `, code(name), "."]);
  for (const [name, share] of worst(check.top1)) texts.push([`Agreement: top1 the same in ${Math.floor(share * 1e3) / 10}% of `, code(name), "."]);
  if (check.first_bad_tensor) texts.push(["The first bad tensor is ", link(check.first_bad_tensor), `, which ${check.why}.`]);
  else if (check.status === "failed" && check.why && result !== check.why) texts.push(`The cause: ${check.why}.`);
  if (check.status !== "failed") texts.push(...check.holds_for.map((text) => `Holds for: ${text}.`));
  texts.push(el("span", data.overflow.proved ? "passed" : "", el("b", "", "Overflow: "), data.overflow.text));
  $("#verdict").className = check.status;
  $("#verdict").append(el("h2", "", titles[check.status]), ...texts.map((text) => el("p", "", text)));

  const remedies = [...check.remedies];
  if (check.status === "failed" && !Object.keys(check.errors).length) remedies.push("keep the nodes at fault in fp32 with --exclude");
  else if (check.status === "failed" && isRefused) remedies.push("keep the result as it is with --force");
  // A line must not break inside a flag.
  const marked = (text) => text.split(/(--[a-z][\w-]*)/).map((part, index) => (index % 2 ? el("code", "flag", part) : part));
  const title = check.status === "failed" ? "What to try" : "For more heavy ops in 16 bits";
  if (remedies.length) $("#verdict").append(el("h3", "", title), el("ul", "", remedies.map((text) => el("li", "", marked(text)))));
}

function showRun() {
  const capped = (texts, noun) => (texts.length > 3 ? [code(texts[0]), folded(counted(texts.length, noun), texts)] : lines(texts.map(code)));
  const names = data.samples.map((each) => each.name).filter(Boolean);
  const generated = data.samples.length - names.length;
  const sizes = ({ shapes }) => Object.entries(shapes).map(([name, dims]) => `${name} ${dims.join("x") || "scalar"}`).join(", ");
  const source = [...capped(names, "sample"), ...lines([generated && counted(generated, "generated sample")])];
  const facts = {
    Data: source.length ? source : [check.measured_on ? "none: the verdict is that of the plan" : "none: nothing was run"],
    Shapes: capped([...new Set(data.samples.map(sizes))].filter(Boolean), "shape"),
    Flags: [data.flags.length ? code(data.flags.join(" ")) : "the defaults"],
    "Written to": data.output ? [code(data.output)] : [],
  };
  const known = Object.entries(facts).filter(([, content]) => content.length);
  $("#run").append(el("dl", "", known.flatMap(([name, content]) => [el("dt", "quiet", name), el("dd", "", content)])));
}

function showFigures() {
  const { heavy_ops: heavy, arithmetic_share: share, bytes } = data;
  const figures = [
    share === null ? ["n/a", "no fp32 heavy op"] : [percent(share), `${dtype} arithmetic`],
    [`${count(heavy.low)} of ${count(heavy.total)}`, `heavy ops in ${dtype}`],
    isRefused ? ["not written", `original: ${size(bytes.before)}`] : [size(bytes.after), `from ${size(bytes.before)}`],
    [count(data.fusions.length - data.fusions_missed), `fused, ${count(data.fusions_missed)} missed`],
    [count(data.rescaled), "tensors rescaled"],
    [count(data.casts), "Casts"],
  ];
  if ("weights_share" in data) figures.splice(0, 2, [percent(data.weights_share), `${dtype} weights`], ["fp32", "arithmetic"]);
  $("#figures").append(...figures.map(([value, meaning]) => el("div", "", el("b", "", value), el("span", "quiet", meaning))));
  $("#notices").append(...data.notices.map((text) => el("li", "", text)));
}

function showRanges() {
  if (!data.ranges.length) return say("#ranges", "No range was observed.");
  const precisions = new Map(results.toReversed().map(({ name, node }) => [name, node.precision]));
  const points = data.ranges.flatMap(({ tensor, before, after, bound }, index) => {
    const [kind, isRescaled] = [precisions.get(tensor) === dtype ? dtype : "fp32", before !== after];
    const seen = `reaches ${short(before)}${isRescaled ? `, rescaled to ${short(after)}` : ""}, in ${kind}`;
    const point = { index, tensor, text: `${seen}; ${bound === null ? "no bound is known" : `bound ${short(bound)}`}` };
    return [
      ...(bound === null ? [] : [{ ...point, kind: "bound", value: bound, isAside: true }]),
      ...(isRescaled ? [{ ...point, kind: "before", value: before, isAside: true }] : []),
      { ...point, kind, value: after, from: isRescaled ? before : undefined },
    ];
  });
  const limits = [["largest", data.limits.max], ["smallest normal", data.limits.smallest_normal]];
  const legend = { bound: "bound (on the ceiling if far higher)", before: "before rescaling", [dtype]: `stored in ${dtype}`, fp32: "kept in fp32" };
  plot("#ranges", points, limits.map(([name, value]) => ({ value, text: `${name} ${dtype}, ${short(value)}` })), legend);
}

function showErrors() {
  if (!data.errors.length) return say("#errors", "No error was traced.");
  const points = data.errors.map(({ tensor, error }, index) => {
    const kind = error === null ? "failed" : error === 0 ? "passed" : "error";
    return { index, tensor, kind, value: error ?? Infinity, text: `error ${errorText(error)}` };
  });
  // The tolerance of a user's own metric is on another scale.
  const isOwnMetric = Object.keys(check.errors).join() === "metric";
  const limits = isOwnMetric ? [] : [{ value: check.tolerance, text: `tolerance of the outputs, ${check.tolerance}` }];
  plot("#errors", points, limits, { error: "error", passed: "exact (on the floor)", failed: "not finite (on the ceiling)" });
}

function showOutputs() {
  const rows = Object.entries(check.errors).sort((a, b) => (b[1] ?? Infinity) - (a[1] ?? Infinity));
  if (!rows.length) return say("#outputs", "No output was compared.");
  function result(name, error) {
    if (error !== null && check.chaotic.includes(name)) return el("span", "unchecked", "chaotic: it misses the tolerance in fp32 too");
    return error !== null && error <= check.tolerance ? el("span", "passed", "within the tolerance") : el("span", "failed", "missed");
  }
  table("#outputs", ["Output", "Error", "Result"], ([name, error]) => [code(name), errorText(error), result(name, error)], 10).show(rows);
}

function showRegions() {
  if (!data.fp32_regions.length) return say("#regions", data.nodes.length ? "No node stays in fp32." : "No node was planned.");
  const groups = grouped(data.fp32_regions, ({ ops, reasons }) => [Object.entries(ops).sort(), [...reasons].sort()]);
  const rows = groups.map((like) => ({ like, cost: like.reduce((sum, each) => sum + each.cost_share, 0) }));
  function cells({ like, cost }) {
    const [{ nodes, ops, reasons }] = like;
    const label = like.length > 1 ? `${count(like.length)} like regions of ${counted(nodes.length, "node")}` : counted(nodes.length, "node");
    const all = like.flatMap((each) => each.nodes);
    return [
      percent(cost),
      [code(nodes[0]), ...(all.length > 1 ? [folded(label, all)] : [])],
      Object.entries(ops).map(([op, number]) => `${count(number)} ${op}`).join(", ") + (like.length > 1 ? " in each" : ""),
      [...lines(reasons.slice(0, 3)), ...(reasons.length > 3 ? [folded("more", reasons.slice(3))] : [])],
    ];
  }
  table("#regions", ["Cost", "Nodes", "Ops", "Because"], cells, 10).show(rows.sort((a, b) => b.cost - a.cost));
}

function showFusions() {
  // A fusion that was left out is also a miss, where its pattern is one that is reported.
  const leftOut = new Set(data.fusions_left_out.map(({ kind, why }) => `${kind} ${why}`));
  const isLeftOut = ({ kind, why }) => leftOut.has(`${kind} ${why}`);
  const met = new Set(data.fusions.map(({ kind, why }) => `${kind} ${why}`));
  const all = [...data.fusions, ...data.fusions_left_out.filter(({ kind, why }) => !met.has(`${kind} ${why}`))];
  if (!all.length) return say("#fusions", "No fusion was made or missed.");
  const rank = ([first]) => (isLeftOut(first) ? 0 : first.op ? 2 : 1);
  const rows = grouped(all, ({ kind, op, why }) => [kind, op, why]).sort((a, b) => rank(a) - rank(b) || b.length - a.length);
  function cells(group) {
    const [[{ kind, op, why }], places] = [group, group.map((each) => each.at)];
    return [
      kind,
      op ? [el("span", "passed", "made: "), op] : [el("span", "missed", rank(group) ? "missed: " : "left out: "), why],
      places.includes("") ? "everywhere" : folded(counted(places.length, "place"), places),
    ];
  }
  table("#fusions", ["Pattern", "Result", "Where"], cells, 10).show(rows);
}

function nodeCells(node) {
  const range = node.range?.map((end) => (end === null ? "infinite" : short(end))).join(" to ");
  return [
    [code(node.names.at(-1)), ...(node.names.length > 1 ? [folded(`${node.names.length} nodes folded`, node.names)] : [])],
    breakable(node.op),
    el("span", node.precision, node.precision),
    [`${node.reason} `, el("span", "quiet", `[${node.rule}]`), ...lines([node.rescaling, breakable(node.fusion)], "quiet")],
    [range ?? "", ...lines([node.bound !== null && `bound ${short(node.bound)}`], "bound")],
    [code(node.change), ...lines([breakable(node.caution)], "caution")],
  ];
}

// As Python's fnmatch has it. Null if the text is no glob.
function glob(text) {
  const literal = (char) => `\\u{${char.codePointAt(0).toString(16)}}`;
  const span = (_, from, to) => (!to ? literal(from) : from <= to ? `${literal(from)}-${literal(to)}` : "");
  const source = text.replace(/\*+|\?|\[(!?)(.[^\]]*)\]|./gsu, (part, not, set) => {
    if (set) return `[${not && "^"}${set.replace(/(.)(?:-(.))?/gsu, span)}]`;
    return part[0] === "*" ? ".*" : part === "?" ? "." : literal(part);
  });
  return /[*?]|\[.+\]/.test(text) ? new RegExp(`^${source}$`, "su") : null;
}

// The nodes that a search keeps: those of that very name, else those that fit it as one glob or fit each of its words.
function searcher() {
  // A node answers to its op, to those that were folded into it and to the one that it was fused into.
  const fusedInto = new Map(data.fusions.filter(({ op }) => op).flatMap(({ op, nodes }) => nodes.map((name) => [name, op])));
  function opsOf(node) {
    const all = [node.op, ...node.original_ops, ...node.names.map((name) => fusedInto.get(name)).filter(Boolean)];
    return all.flatMap((op) => [op, opType(op)]);
  }
  const ops = new Set([...$("#search").dataset.ops.split(" "), ...data.nodes.flatMap(opsOf)]);
  const used = new Set(data.nodes.map((node) => node.op.toLowerCase()));
  const entries = data.nodes.map((node) => {
    const [names, own] = [[...node.names, node.output, ...node.other_outputs].map(printable), opsOf(node)];
    const prose = printable([node.precision, node.rule, node.reason, node.rescaling, node.fusion].join(" ")).toLowerCase();
    return { node, names, own, words: new Set(prose.split(/[^\w-]+/)), text: [...names, ...own, prose].join(" ").toLowerCase() };
  });
  function test(word) {
    const [pattern, lower] = [glob(word), word.toLowerCase()];
    if (ops.has(word)) return ({ own, names }) => own.includes(word) || names.includes(word);
    if (used.has(lower)) return ({ own, words }) => own.some((op) => op.toLowerCase() === lower) || words.has(lower);
    return ({ names, text }) => text.includes(lower) || (pattern && names.some((name) => pattern.test(name)));
  }
  return (typed) => {
    const query = printable(typed);
    const named = ops.has(query) ? [] : entries.filter(({ names }) => names.includes(query));
    const [whole, tests] = [glob(query), query.split(" ").filter(Boolean).map(test)];
    const fits = (entry) => tests.every((each) => each(entry)) || (whole && entry.names.some((name) => whole.test(name)));
    return (named.length ? named : entries.filter(fits)).map((entry) => entry.node);
  };
}

function showNodes() {
  const { show, shown } = table("#nodes", ["Node", "Op", "Precision", "Because", "Range", "To change"], nodeCells, 50);
  // The column fits its longest op, so that a line breaks only in the domain before it.
  const longest = data.nodes.reduce((most, node) => Math.max(most, opType(node.op).length), 10);
  $("#nodes th:nth-child(2)").style.width = `${Math.min(longest, 36) + 3}ch`;
  const [search, precision, found] = [$("#search"), $("#precision"), searcher()];
  for (const name of new Set(data.nodes.map((node) => node.precision).sort())) precision.append(new Option(name));
  search.oninput = precision.onchange = () => show(found(search.value).filter((node) => ["", node.precision].includes(precision.value)));
  show(data.nodes);

  // Each visit to a node is an entry in the history. Going back restores the table, the focus and the place.
  const views = new Map();
  let address = "";
  function follow() {
    if (address === location.hash) return;
    views.set(address, { query: search.value, filter: precision.value, rows: shown(), focus: document.activeElement });
    address = location.hash;
    const [view, tensor] = [history.state?.scroll === undefined ? null : views.get(address), new URLSearchParams(address.slice(1)).get("node")];
    if (view) {
      [search.value, precision.value] = [view.query, view.filter];
      show(...view.rows);
      view.focus.focus({ preventScroll: true });
      scrollTo(0, history.state.scroll);
    } else {
      const maker = makerOf(tensor);
      [search.value, precision.value] = [printable(maker?.output ?? tensor ?? ""), ""];
      show(maker ? [maker] : found(search.value));
      if (tensor === null) return;
      $("#nodes").focus({ preventScroll: true });
      $("#nodes").scrollIntoView();
    }
  }
  addEventListener("popstate", follow);
  follow();
  return (tensor) => {
    history.replaceState({ scroll: scrollY }, "");
    if (location.hash === addressOf(tensor)) address = null; // The same node again: show it anew.
    history[address === null ? "replaceState" : "pushState"](null, "", addressOf(tensor));
    follow();
  };
}

showVerdict();
showRun();
showFigures();
showRanges();
showErrors();
showOutputs();
showRegions();
showFusions();
const visit = showNodes();
