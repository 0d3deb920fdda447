"use strict";

const RULER = 22; // Heights, in CSS pixels.
const LANE_TITLE = 22;
const ROW = { steps: 18, account: 20, host: 17, gpu: 20 };
const NARROWEST_US = 1;
const GAP_OPACITY = 0.2;
const MERGED_OPACITY = 0.6; // Zoomed in on, many short events must not pass for one long one.

function formatTime(us) {
  const [unit, scale] = us < 1e3 ? ["µs", 1] : us < 1e6 ? ["ms", 1e3] : ["s", 1e6];
  return `${Number((us / scale).toPrecision(3))} ${unit}`;
}

/** A moment, with enough digits to tell it from one `resolution` microseconds later. */
function formatMoment(us, resolution) {
  const size = Math.max(us, resolution);
  const [unit, scale] = size < 1e3 ? ["µs", 1] : size < 1e6 ? ["ms", 1e3] : ["s", 1e6];
  const digits = Math.max(0, Math.ceil(Math.log10(scale / resolution) - 1e-9));
  return us ? `${(us / scale).toFixed(digits)} ${unit}` : "0";
}

/** The lanes from top to bottom, each with its spans and its place on the canvas. */
function layOut({ steps, lanes, labels }) {
  const all = lanes.map((lane) => ({
    name: lane.name,
    kind: lane.kind,
    spans: lane.start_us.map((start, i) => {
      const [name, part] = labels[lane.label[i]];
      const [duration, depth, count] = [lane.duration_us[i], lane.depth[i], lane.count[i]];
      return { name, part, start, duration, depth, count };
    }),
  }));
  const spans = steps.map(([number, start, duration]) => ({
    name: `step ${number}`, part: null, start, duration, depth: 0, count: 1,
  }));
  if (spans.length) all.unshift({ name: "", kind: "steps", spans });
  let y = RULER;
  for (const lane of all) {
    const rows = lane.spans.reduce((most, span) => Math.max(most, span.depth + 1), 1);
    lane.top = y + (lane.name ? LANE_TITLE : 0);
    lane.bottom = y = lane.top + rows * ROW[lane.kind];
  }
  return all;
}

/** Draws one trace on a canvas, and keeps the stretch of time that is in view. */
class Timeline {
  constructor(section) {
    const data = JSON.parse(section.querySelector("script").textContent);
    this.canvas = section.querySelector("canvas");
    this.range = section.querySelector(".range");
    this.pen = this.canvas.getContext("2d");
    this.lanes = layOut(data);
    this.account = this.lanes.find((lane) => lane.kind === "account")?.spans ?? [];
    this.meanings = data.meanings;
    this.whole = this.length = data.window_us;
    this.start = 0;
    this.height = (this.lanes.at(-1)?.bottom ?? RULER) + 2;
    this.canvas.style.height = `${this.height}px`;
    this.paints = new Map();
  }

  show(start, length) {
    this.length = this.allowed(length);
    this.start = Math.min(Math.max(start, 0), this.whole - this.length);
    this.draw();
  }

  allowed(length) {
    return Math.min(Math.max(length, NARROWEST_US), this.whole);
  }

  /** Magnifies by `factor`, keeping still the point at `anchor` (0 to 1) of the width. */
  zoom(factor, anchor = 0.5) {
    const length = this.allowed(this.length / factor);
    this.show(this.start + (this.length - length) * anchor, length);
  }

  pan(pixels) {
    this.show(this.start + (pixels / this.width) * this.length, this.length);
  }

  frame({ start, duration }) {
    this.show(start - duration * 0.03, duration * 1.06);
  }

  x(us) {
    return ((us - this.start) / this.length) * this.width;
  }

  /** The span under a point and its lane. In a gap of a GPU lane, the span of its cause. */
  at(x, y) {
    const lane = this.lanes.find(({ top, bottom }) => top <= y && y < bottom);
    if (!lane) return null;
    const depth = Math.floor((y - lane.top) / ROW[lane.kind]);
    const find = (spans, slack) =>
      spans.find((span) => span.depth === depth && this.x(span.start) - slack <= x &&
        x <= this.x(span.start + span.duration) + slack);
    const span = find(lane.spans, 0) ?? find(lane.spans, 2);
    if (span) return { span, kind: lane.kind };
    const gap = lane.kind === "gpu" && find(this.account, 0);
    return gap && gap.part !== "compute" ? { span: gap, kind: "account" } : null;
  }

  draw() {
    const { canvas, pen } = this;
    this.width = canvas.clientWidth;
    if (!this.width) return;
    canvas.width = Math.round(this.width * devicePixelRatio);
    canvas.height = Math.round(this.height * devicePixelRatio);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.textBaseline = "middle";
    const style = getComputedStyle(canvas);
    this.font = `11px ${style.fontFamily}`;
    this.theme = Object.fromEntries(["text", "muted", "line", "event"].map(
      (name) => [name, style.getPropertyValue(`--${name}`)]));
    this.drawRuler();
    this.drawGaps();
    for (const lane of this.lanes) this.drawLane(lane);
    this.range.textContent = this.length < this.whole
      ? `${formatTime(this.length)} from ${formatMoment(this.start, this.length / 100)}`
      : `all ${formatTime(this.whole)}`;
  }

  drawRuler() {
    const { pen } = this;
    const least = (this.length * 90) / this.width;
    const power = 10 ** Math.floor(Math.log10(least));
    const tick = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
    pen.font = this.font;
    for (let i = Math.ceil(this.start / tick); i * tick < this.start + this.length; i++) {
      const x = Math.round(this.x(i * tick));
      const label = formatMoment(i * tick, tick);
      pen.fillStyle = this.theme.line;
      pen.fillRect(x, 2, 1, this.height);
      pen.fillStyle = this.theme.muted;
      if (x + 4 + pen.measureText(label).width < this.width) pen.fillText(label, x + 4, 9);
    }
  }

  /** Bands behind the GPU's lanes, wherever it does not compute. */
  drawGaps() {
    const { pen } = this;
    const lanes = this.lanes.filter((lane) => lane.kind === "gpu");
    if (!lanes.length) return;
    const { top } = lanes[0];
    pen.globalAlpha = GAP_OPACITY;
    for (const gap of this.account.filter((span) => span.part !== "compute")) {
      pen.fillStyle = this.paint(gap.part).fill;
      pen.fillRect(...this.box(gap, top, lanes.at(-1).bottom - top - 1));
    }
    pen.globalAlpha = 1;
  }

  drawLane(lane) {
    const { pen } = this;
    const height = ROW[lane.kind] - 1;
    pen.font = `600 ${this.font}`;
    pen.fillStyle = this.theme.text;
    pen.fillText(lane.name, 0, lane.top - 8);
    pen.font = this.font;
    if (lane.kind === "account") pen.clearRect(0, lane.top, this.width, height);
    for (const span of lane.spans) {
      if (span.start > this.start + this.length) break;
      if (span.start + span.duration < this.start) continue;
      this.drawSpan(span, lane.kind, this.box(span, lane.top + span.depth * (height + 1), height));
    }
  }

  /** Where a span lies, cut to the canvas: one that runs far outside it is drawn badly. */
  box(span, y, height) {
    const within = (x) => Math.min(Math.max(x, -2), this.width + 2);
    const left = within(this.x(span.start));
    return [left, y, within(this.x(span.start + span.duration)) - left, height];
  }

  drawSpan(span, kind, [x, y, width, height]) {
    const { pen } = this;
    const { fill, ink } = this.paint(span.part);
    const merged = kind !== "account" && span.count > 1 && width > 4;
    pen.fillStyle = fill;
    if (kind === "account") {
      // Spans that share a pixel add up to its colour, and leave no pale seam.
      pen.globalCompositeOperation = "lighter";
      pen.fillRect(x, y, width, height);
      pen.globalCompositeOperation = "source-over";
    } else {
      pen.globalAlpha = merged ? MERGED_OPACITY : 1;
      pen.fillRect(x, y, width > 4 ? width - 1 : Math.max(width, 0.5), height);
      pen.globalAlpha = 1;
    }
    if (width < 30) return;
    const left = Math.max(x, 0) + 4;
    const label = merged ? `${span.count} events: ${span.name}` : span.name;
    pen.fillStyle = ink;
    pen.fillText(this.fit(label, x + width - left - 4), left, y + height / 2 + 0.5);
  }

  fit(name, room) {
    const width = this.pen.measureText(name).width;
    if (width <= room) return name;
    let kept = Math.floor((name.length * room) / width);
    while (kept > 0 && this.pen.measureText(`${name.slice(0, kept)}…`).width > room) kept--;
    return kept > 2 ? `${name.slice(0, kept)}…` : "";
  }

  /** The colours of a part, as the style sheet has them. */
  paint(part) {
    if (!part) return { fill: this.theme.event, ink: this.theme.text };
    if (!this.paints.has(part)) {
      const probe = document.body.appendChild(document.createElement("i"));
      probe.className = part;
      const style = getComputedStyle(probe);
      const color = style.backgroundColor;
      const fill = style.backgroundImage === "none" ? color : this.stripes(color);
      this.paints.set(part, { fill, ink: style.getPropertyValue("--ink") || "#000" });
      probe.remove();
    }
    return this.paints.get(part);
  }

  stripes(color) {
    const tile = Object.assign(document.createElement("canvas"), { width: 8, height: 8 });
    const pen = tile.getContext("2d");
    pen.fillStyle = color;
    pen.fillRect(0, 0, 8, 8);
    pen.strokeStyle = "#fff6";
    pen.lineWidth = 2;
    pen.stroke(new Path2D("M-2 2L2-2M0 8L8 0M6 10L10 6"));
    return this.pen.createPattern(tile, "repeat");
  }
}
