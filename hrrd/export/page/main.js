// Joins the parts: a change of the selection, the weight or the search redraws what depends on it.

const WEIGHT_TITLES = new Map([
  ["task-clock", "CPU time"],
  ["cpu-clock", "CPU time (cpu-clock)"],
  ["samples", "Samples"],
  ["off-cpu", "Off-CPU time"],
  ["python", "Python time"],
]);

function showHeader(recording) {
  const { title, labels, processes, startMs, steps, stepNs, lanes, gpu, profiles, notes, verdicts } = recording;
  const start = `${calendarDay(startMs)} ${timeOfDay(startMs, 1000)}`;
  $("title").textContent = title;
  $("subtitle").textContent = [start, `${count(processes)} process${processes > 1 ? "es" : ""}`, ...labels].join(" · ");
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const cpu = lanes.find((lane) => lane.group === "Counters" && lane.name === "CPU");
  const figures = [
    ["Duration", duration(steps * stepNs)],
    ["CPU time", cpu && duration(sum(cpu.values) * stepNs)],
    ["Samples", profiles.samples && count(sum(profiles.samples.values.get("samples")))],
    ["GPU idle", gpu && percent(gpu.idle)],
  ];
  for (const [name, text] of figures.filter(([, text]) => text)) {
    $("figures").append(element("div", "", element("dt", "", name), element("dd", "", text)));
  }
  $("verdicts").append(...verdicts.map((verdict) => element("li", "", verdict)));
  $("notes").append(...notes.map((note) => element("li", "", note)));
}

class Page {
  constructor(recording) {
    this.recording = recording;
    this.selection = { range: null, threads: null, phase: "all" };
    this.update = oncePerFrame(() => this.#update());
    this.redraw = oncePerFrame(() => [this.timeline, this.flame].forEach((part) => part.draw()));
    this.timeline = new Timeline(recording, this.selection, this.update);
    this.flame = new Flame(recording.functions, this.#describe);
    this.table = new FunctionTable(recording.functions, this.#describe, (fn) => {
      const name = recording.functions.name[fn];
      $("search").value = $("search").value === name ? "" : name;
      this.update();
    });
    this.#connectControls();
    this.#update();
    new ResizeObserver(this.redraw).observe($("overlay"));
  }

  #connectControls() {
    const { recording, selection, timeline } = this;
    for (const { name, isEstimate } of recording.weights) {
      const title = (WEIGHT_TITLES.get(name) ?? name) + (isEstimate ? " (estimate)" : "");
      $("weight").append(new Option(title, name, false, name === recording.weight));
    }
    $("weight").hidden = !recording.weights.length;
    $("weight").onchange = $("search").oninput = this.update;
    $("phases").hidden = !recording.gpu;
    const change = (view, changes) => {
      if (view) {
        timeline.view = view;
        this.redraw();
      }
      Object.assign(selection, changes);
      this.update();
    };
    for (const button of $("phases").children) button.onclick = () => change(null, { phase: button.dataset.phase });
    $("zoom").onclick = () => change(selection.range, { range: null });
    $("reset").onclick = () => change([0, recording.steps], { range: null, threads: null, phase: "all" });
    document.onkeydown = (event) => {
      if (event.target === $("search")) return;
      if (event.key === "Escape") this.flame.focus ? this.flame.zoomTo(0) : $("reset").click();
      if (event.key === "/") {
        event.preventDefault();
        $("search").focus();
      }
    };
  }

  #amount(value) {
    return (this.weight.isEstimate ? "~" : "") + (this.weight.isTime ? duration(value) : count(value));
  }

  #describe = (fn, own, total) => {
    const { name, module } = this.recording.functions;
    const figure = (value) => `${this.#amount(value)} (${percent(value / this.sums.whole)})`;
    return [name[fn] ?? "all", module[fn], `Total ${figure(total)} · self ${figure(own)}`];
  };

  #update() {
    const { recording, selection, timeline } = this;
    const isZoomed = timeline.view[1] - timeline.view[0] < recording.steps;
    const range = selection.range ?? (isZoomed ? timeline.view : null);
    timeline.showSelection();
    $("zoom").disabled = !selection.range;
    $("reset").disabled = !range && !selection.threads && selection.phase === "all";
    for (const button of $("phases").children) button.ariaPressed = button.dataset.phase === selection.phase;
    $("range").textContent = range ? this.#describeRange(range) : "Drag to select a range; click a thread to select it";
    this.weight = recording.weights[$("weight").selectedIndex];
    if (this.weight) this.#showStacks({ ...selection, range });
    else $("empty").hidden = false;
  }

  #describeRange(range) {
    const [from, to] = range.map(this.recording.timeAt);
    const precision = Math.min(1000, (to - from) / 50);
    return `${timeOfDay(from, precision)} – ${timeOfDay(to, precision)} (${duration((to - from) * 1e6)})`;
  }

  #showStacks(selection) {
    const { functions, profiles } = this.recording;
    const sums = (this.sums = profiles[this.weight.profile].sum(this.weight.name, selection));
    const sought = $("search").value.trim().toLowerCase();
    const matches = sought ? functions.searched.map((text) => text.includes(sought)) : null;
    this.flame.show(sums, matches);
    this.table.show(sums, matches, this.weight.isEstimate ? "~" : "");
    const parts = [this.#amount(sums.whole)];
    if (selection.threads) parts.push(`in ${count(selection.threads.size)} thread${selection.threads.size > 1 ? "s" : ""}`);
    if (selection.phase !== "all") parts.push(`while the GPU was ${selection.phase}`);
    $("total").textContent = parts.join(" ");
    const share = matches && sums.whole ? sums.profile.matchedWeight(sums, matches) / sums.whole : null;
    $("matched").textContent = share === null ? "" : `${percent(share)} matches`;
  }
}

let page = null;
const darkness = matchMedia("(prefers-color-scheme: dark)");

function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  page?.redraw();
}

setTheme(darkness.matches);
darkness.onchange = () => setTheme(darkness.matches);
$("theme").onclick = () => setTheme(document.documentElement.dataset.theme !== "dark");

const recording = await loadRecording();
showHeader(recording);
page = new Page(recording);
document.body.dataset.ready = "";
