// Lanes on one axis. Dragging selects a range, and a thread's or a process's label selects its threads.

const TICKS_MS = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 15e3, 3e4].concat(
  [1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, 1440, 2880, 10080, 43200, 525600].map((minutes) => minutes * 6e4),
);
const MANY_THREADS = 8;

class Timeline {
  constructor(recording, selection, onChange) {
    Object.assign(this, { recording, selection, onChange, view: [0, recording.steps] });
    this.#buildLanes();
    this.#followPointer();
  }

  #buildLanes() {
    const { lanes } = this.recording;
    const isCrowded = lanes.filter((lane) => lane.threads).length > MANY_THREADS;
    const groups = new Map();
    for (const lane of lanes) {
      lane.peak = lane.values.reduce((most, value) => (value > most ? value : most), 0);
      const hasFixedScale = lane.unit === "share" || lane.threads;
      lane.top = hasFixedScale ? Math.max(1, lane.threads?.length > 1 ? lane.peak : 1) : lane.peak || 1;
      lane.canvas = element("canvas");
      const remark = hasFixedScale ? lane.detail : `peak ${UNITS[lane.unit](lane.peak)}`;
      const label = this.#label("label", lane.threads, element("span", "", lane.name), element("small", "", remark));
      label.title = `${lane.name} ${lane.detail}`;
      lane.row = element("div", lane.threads && isCrowded ? "lane thin" : "lane", label, lane.canvas);
      groups.set(lane.group, [...(groups.get(lane.group) ?? []), lane]);
    }
    for (const [name, members] of groups) {
      const heading = this.#label("heading", members[0].threads && members.flatMap((lane) => lane.threads), name);
      heading.title = name;
      $("lanes").append(element("div", "group", heading, element("div", "", ...members.map((lane) => lane.row))));
    }
  }

  #label(className, threads, ...children) {
    const label = element(threads ? "button" : "div", className, ...children);
    if (threads) label.onclick = (event) => this.#chooseThreads(threads, event.shiftKey || event.ctrlKey || event.metaKey);
    return label;
  }

  #chooseThreads(threads, adds) {
    const before = this.selection.threads ?? new Set();
    const isUndone = threads.every((number) => before.has(number)) && (adds || before.size === threads.length);
    const chosen = new Set(adds ? before : []);
    for (const number of threads) isUndone ? chosen.delete(number) : chosen.add(number);
    this.selection.threads = chosen.size ? chosen : null;
    this.onChange();
  }

  #stepAt(event) {
    const { left, width } = $("overlay").getBoundingClientRect();
    return this.view[0] + clamp((event.clientX - left) / width, 0, 1) * (this.view[1] - this.view[0]);
  }

  #followPointer() {
    const overlay = $("overlay");
    let anchor = null;
    const drag = (event) => {
      const ends = [anchor.step, this.#stepAt(event)].sort((a, b) => a - b);
      this.selection.range = Math.abs(event.clientX - anchor.x) > 3 && ends[0] < ends[1] ? ends : null;
      this.onChange();
    };
    overlay.onpointerdown = (event) => {
      if (event.button) return;
      anchor = { x: event.clientX, step: this.#stepAt(event) };
      overlay.setPointerCapture(event.pointerId);
    };
    overlay.onpointermove = (event) => {
      if (anchor) drag(event);
      $("cursor").hidden = Boolean(anchor);
      $("cursor").style.left = `${event.clientX - overlay.getBoundingClientRect().left}px`;
      showTip(event, anchor ? null : this.#describe(event));
    };
    overlay.onpointerup = (event) => {
      if (anchor) drag(event);
      anchor = null;
    };
    overlay.onpointercancel = () => (anchor = null);
    overlay.onpointerleave = (event) => {
      $("cursor").hidden = true;
      showTip(event, null);
    };
  }

  #describe(event) {
    const { lanes, gaps, steps, stepNs, timeAt } = this.recording;
    const lane = lanes.find(({ row }) => row.getBoundingClientRect().bottom >= event.clientY);
    if (!lane) return null;
    const step = this.#stepAt(event);
    const value = lane.values[Math.min(Math.floor(step), steps - 1)];
    const gap = gaps.find(([from, to]) => from - 1 <= step && step <= to + 1);
    return [
      `${lane.name}: ${Number.isNaN(value) ? "not measured" : UNITS[lane.unit](value)}`,
      [lane.group, lane.detail].filter(Boolean).join(" · "),
      timeOfDay(timeAt(step), stepNs / 1e6),
      gap && `Gap: ${gap[2]}`,
    ];
  }

  showSelection() {
    const { range, threads, phase } = this.selection;
    const [from, to] = this.view;
    const brush = $("brush");
    brush.hidden = !range;
    if (range) {
      brush.style.left = `${(100 * (range[0] - from)) / (to - from)}%`;
      brush.style.width = `${(100 * (range[1] - range[0])) / (to - from)}%`;
    }
    for (const lane of this.recording.lanes.filter((lane) => lane.threads)) {
      const isChosen = Boolean(threads?.has(lane.threads[0]));
      lane.row.classList.toggle("chosen", isChosen);
      lane.row.classList.toggle("unchosen", Boolean(threads) && !isChosen);
    }
    if (phase !== this.shadedPhase) this.#drawShade();
  }

  draw() {
    const width = $("overlay").clientWidth;
    const heights = this.recording.lanes.map((lane) => lane.canvas.clientHeight);
    const colours = Object.fromEntries(["gpu", "hip", "counter", "memory", "thread"].map((n) => [n, themeValue(n)]));
    this.recording.lanes.forEach((lane, at) => {
      const byUnit = { share: "gpu", bytes: "memory" }[lane.unit] ?? (lane.group === "HIP calls" ? "hip" : "counter");
      const context = prepareCanvas(lane.canvas, width, heights[at]);
      context.fillStyle = colours[lane.threads ? "thread" : byUnit];
      this.#drawLane(context, lane, width, heights[at]);
    });
    this.#drawAxis(width);
    this.#drawShade();
  }

  // For each of `columns` across the view, the mean of the steps under it, or for memory their peak.
  #resample(values, columns, wantsPeak) {
    const [from, to] = this.view;
    return Float32Array.from({ length: columns }, (_, column) => {
      const first = Math.floor(from + ((to - from) * column) / columns);
      const end = Math.max(first + 1, Math.floor(from + ((to - from) * (column + 1)) / columns));
      let [sum, known, peak] = [0, 0, 0];
      for (let step = first; step < end; step++) {
        if (!(values[step] >= 0)) continue;
        sum += values[step];
        known++;
        peak = Math.max(peak, values[step]);
      }
      return wantsPeak && known ? peak : sum / known;
    });
  }

  #drawLane(context, lane, width, height) {
    const values = this.#resample(lane.values, width, lane.unit === "bytes");
    const [back, area, edge] = [new Path2D(), new Path2D(), new Path2D()];
    for (let x = 0, end = 1; x < width; x = end++) {
      while (end < width && values[end] === values[x]) end++;
      if (Number.isNaN(values[x])) continue;
      back.rect(x, 0, end - x, height);
      if (!values[x]) continue;
      const level = Math.max(1, Math.min(1, values[x] / lane.top) * height);
      area.rect(x, height - level, end - x, level);
      edge.rect(x, height - level, end - x, 1);
    }
    for (const [path, opacity] of [[back, 0.06], [area, 0.55], [edge, 1]]) {
      context.globalAlpha = opacity;
      context.fill(path);
    }
  }

  #drawAxis(width) {
    const context = prepareCanvas($("axis"), width, 24);
    const [from, to] = this.view.map(this.recording.timeAt);
    const every = TICKS_MS.find((ms) => (ms / (to - from)) * width >= 105) ?? TICKS_MS.at(-1);
    const zone = new Date(from).getTimezoneOffset() * 6e4;
    context.font = `11px ${themeValue("sans")}`;
    context.fillStyle = themeValue("quiet");
    for (let time = Math.ceil((from - zone) / every) * every + zone; time <= to && to > from; time += every) {
      const x = Math.round(((time - from) / (to - from)) * width);
      const text = (time - zone) % 864e5 ? timeOfDay(time, every) : calendarDay(time);
      context.fillRect(x, 9, 1, 15);
      if (x + context.measureText(text).width + 5 < width) context.fillText(text, x + 5, 17);
    }
  }

  // Veils the time that the chosen phase leaves out, and marks the gaps.
  #drawShade() {
    const { gpu, gaps } = this.recording;
    const width = $("overlay").clientWidth;
    const [from, to] = this.view;
    const context = prepareCanvas($("shade"), width, 1);
    this.shadedPhase = this.selection.phase;
    if (this.shadedPhase !== "all") {
      const [veil, tint] = [themeValue("card"), themeValue("accent")];
      this.#resample(gpu.busy, width, false).forEach((busy, x) => {
        const kept = (this.shadedPhase === "busy" ? busy : 1 - busy) || 0;
        for (const [colour, opacity] of [[veil, 0.5 * (1 - kept)], [tint, 0.12 * kept]]) {
          context.fillStyle = colour;
          context.globalAlpha = opacity;
          context.fillRect(x, 0, 1, 1);
        }
      });
    }
    const marks = new Path2D();
    const scale = width / (to - from);
    for (const [start, end] of gaps) marks.rect((start - from) * scale, 0, Math.max(2, (end - start) * scale), 1);
    context.fillStyle = themeValue("gap");
    context.globalAlpha = 0.18;
    context.fill(marks);
  }
}

