// Text and drawing helpers. Names from a process reach the page only through textContent and fillText.

const $ = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const themeValue = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const count = (value) => Math.round(value).toLocaleString("en-US");

function scaled(value, units) {
  const [factor, unit] = units.find(([size]) => value >= size) ?? units.at(-1);
  const figure = value / factor;
  return `${figure.toFixed(figure >= 100 || figure === 0 ? 0 : figure >= 10 ? 1 : 2)}${unit}`;
}

function duration(ns) {
  if (ns >= 7200e9) return `${(ns / 3600e9).toFixed(1)} h`;
  return ns >= 600e9 ? `${(ns / 60e9).toFixed(1)} min` : scaled(ns, [[1e9, " s"], [1e6, " ms"]]);
}

const UNITS = {
  share: (value) => `${Math.round(100 * value)}%`,
  cpus: (value) => `${count(100 * value)}%`,
  bytes: (value) => scaled(value, [[2 ** 30, " GiB"], [2 ** 20, " MiB"], [2 ** 10, " KiB"]]),
  rate: (value) => scaled(value, [[1e9, "G/s"], [1e6, "M/s"], [1e3, "k/s"], [1, "/s"]]),
};

const padded = (value, digits = 2) => String(value).padStart(digits, "0");

function calendarDay(ms) {
  const date = new Date(ms);
  return `${date.getFullYear()}-${padded(date.getMonth() + 1)}-${padded(date.getDate())}`;
}

function timeOfDay(ms, precisionMs) {
  const date = new Date(Math.round(ms));
  const parts = [date.getHours(), date.getMinutes(), ...(precisionMs < 60e3 ? [date.getSeconds()] : [])];
  const digits = clamp(3 - Math.floor(Math.log10(precisionMs)), 0, 3);
  const fraction = digits ? `.${padded(date.getMilliseconds(), 3).slice(0, digits)}` : "";
  return parts.map((part) => padded(part)).join(":") + fraction;
}

// Gives a cleared context whose units are CSS pixels.
function prepareCanvas(canvas, width, height) {
  const ratio = Math.min(window.devicePixelRatio || 1, 30000 / Math.max(height, 1));
  canvas.width = Math.round(width * ratio);
  canvas.height = Math.round(height * ratio);
  const context = canvas.getContext("2d");
  context.scale(ratio, ratio);
  return context;
}

function showTip(event, lines) {
  const tip = $("tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.replaceChildren(...lines.filter(Boolean).map((line) => element("div", "", line)));
  tip.style.left = "0";
  const { width, height } = tip.getBoundingClientRect();
  const below = event.clientY + 18;
  tip.style.left = `${clamp(event.clientX + 12, 0, window.innerWidth - width - 8)}px`;
  tip.style.top = `${below + height > window.innerHeight ? event.clientY - height - 10 : below}px`;
}

// Runs `work` once before the next frame, however often it is asked for.
function oncePerFrame(work) {
  let isDue = false;
  return () => {
    if (isDue) return;
    isDue = true;
    requestAnimationFrame(() => {
      isDue = false;
      work();
    });
  };
}

