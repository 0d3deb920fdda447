
// A wheel that was moving the page this recently goes on moving it, and does not zoom.
const SCROLL_REST_MS = 350;

const tooltip = document.getElementById("tooltip");
let lastScroll = -Infinity;

function describe({ span, kind }, timeline) {
  const from = formatMoment(span.start, timeline.length / 1000);
  const lines = [span.name, `${formatTime(span.duration)}, from ${from}`];
  if (span.count > 1) {
    const what = kind === "account" ? "stretches" : "events";
    lines.push(`${span.count.toLocaleString("en")} short ${what}, named for what fills most of them`);
  }
  if (kind === "account") lines.push(timeline.meanings[span.part] ?? "");
  if (kind === "host" && span.part) lines.push(`counts as ${span.part} where it holds up the job`);
  return lines;
}

function showTooltip(event, timeline) {
  const hit = timeline.at(event.offsetX, event.offsetY);
  tooltip.hidden = !hit;
  if (!hit) return;
  tooltip.replaceChildren(...describe(hit, timeline).map((textContent) =>
    Object.assign(document.createElement("div"), { textContent })));
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const below = event.clientY + 18;
  const rightmost = document.documentElement.clientWidth - width - 8;
  tooltip.style.left = `${Math.max(4, Math.min(event.clientX + 12, rightmost))}px`;
  tooltip.style.top = `${below + height < innerHeight ? below : event.clientY - height - 10}px`;
}

function followPointer(timeline) {
  const { canvas } = timeline;
  let grabbedAt = null;
  canvas.addEventListener("pointerdown", (event) => {
    canvas.setPointerCapture(event.pointerId);
    grabbedAt = event.clientX;
    showTooltip(event, timeline);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (canvas.hasPointerCapture(event.pointerId)) {
      timeline.pan(grabbedAt - event.clientX);
      grabbedAt = event.clientX;
    }
    showTooltip(event, timeline);
  });
  // A finger leaves as it lifts, and its tooltip is read after that.
  canvas.addEventListener("pointerleave", (event) => {
    if (event.pointerType !== "touch") tooltip.hidden = true;
  });
  canvas.addEventListener("dblclick", (event) => {
    const hit = timeline.at(event.offsetX, event.offsetY);
    if (hit) timeline.frame(hit.span);
  });
}

function followWheel(timeline) {
  timeline.canvas.addEventListener("wheel", (event) => {
    const unit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
    const sideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
    const exhausted = !sideways && event.deltaY > 0 && timeline.length === timeline.whole;
    const pinch = event.ctrlKey;
    if (!pinch && (exhausted || event.timeStamp - lastScroll < SCROLL_REST_MS)) return;
    event.preventDefault();
    if (sideways) timeline.pan(event.deltaX * unit);
    else timeline.zoom(2 ** ((-event.deltaY * unit) / (pinch ? 80 : 200)), event.offsetX / timeline.width);
    showTooltip(event, timeline);
  }, { passive: false });
}

function followKeys(timeline) {
  const zoomIn = () => timeline.zoom(1.5);
  const zoomOut = () => timeline.zoom(1 / 1.5);
  const left = () => timeline.pan(-timeline.width / 8);
  const right = () => timeline.pan(timeline.width / 8);
  // W, A, S and D as in Perfetto.
  const actions = {
    "+": zoomIn, "=": zoomIn, w: zoomIn, "-": zoomOut, s: zoomOut, 0: () => timeline.zoom(0),
    ArrowLeft: left, a: left, ArrowRight: right, d: right,
  };
  timeline.canvas.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !actions[event.key]) return;
    event.preventDefault();
    tooltip.hidden = true;
    actions[event.key]();
  });
}

function followButtons(timeline, section) {
  for (const button of section.querySelectorAll("[data-zoom]")) {
    button.addEventListener("click", () => timeline.zoom(Number(button.dataset.zoom)));
  }
  for (const step of section.closest(".panel").querySelectorAll("[data-start]")) {
    step.addEventListener("click", () => {
      timeline.frame({ start: Number(step.dataset.start), duration: Number(step.dataset.duration) });
      section.scrollIntoView({ block: "nearest" });
    });
  }
}

for (const section of document.querySelectorAll(".timeline")) {
  const timeline = new Timeline(section);
  followPointer(timeline);
  followWheel(timeline);
  followKeys(timeline);
  followButtons(timeline, section);
  timeline.draw();
  new ResizeObserver(() => timeline.draw()).observe(timeline.canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => timeline.draw());
}

const tabs = document.querySelectorAll("[data-show]");
for (const tab of tabs) {
  tab.addEventListener("click", () => {
    for (const other of tabs) other.setAttribute("aria-pressed", other === tab);
    for (const panel of document.querySelectorAll(".panel")) {
      panel.hidden = panel.dataset.panel !== tab.dataset.show;
    }
  });
}

addEventListener("scroll", (event) => {
  lastScroll = event.timeStamp;
  tooltip.hidden = true;
});
