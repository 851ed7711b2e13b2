// A flame graph with callers on top. It is drawn on a canvas, and only where a frame is wide enough to see.

const FRAME_HEIGHT = 21;
const NARROWEST_FRAME = 0.7;
const HUES = { native: 26, python: 214, system: 268, kernel: 160 };

class Flame {
  constructor(functions, describe) {
    Object.assign(this, { functions, focus: 0, frames: [] });
    const canvas = $("flame");
    canvas.onpointermove = (event) => {
      const frame = this.#frameAt(event);
      const { profile, own, total } = this.sums;
      showTip(event, frame && describe(frame.node ? profile.function[frame.node] : null, own[frame.node], total[frame.node]));
    };
    canvas.onpointerleave = (event) => showTip(event, null);
    canvas.onclick = (event) => this.zoomTo(this.#frameAt(event)?.node ?? this.focus);
  }

  show(sums, matches) {
    if (sums.profile !== this.sums?.profile) this.focus = 0;
    Object.assign(this, { sums, matches });
    this.draw();
  }

  zoomTo(node) {
    this.focus = node;
    this.draw();
  }

  #frameAt({ offsetX, offsetY }) {
    const depth = Math.floor(offsetY / FRAME_HEIGHT);
    return this.frames.find((frame) => frame.depth === depth && frame.x <= offsetX && offsetX < frame.x + frame.width);
  }

  #layOut(width) {
    const { profile, total } = this.sums;
    let focus = this.focus;
    while (focus && !total[focus]) focus = profile.parent[focus];
    if (!total[focus]) return [];
    const path = [focus];
    while (path[0]) path.unshift(profile.parent[path[0]]);
    const frames = path.map((node, depth) => ({ node, depth, x: 0, width, isAbove: node !== focus }));
    for (let at = frames.length - 1; at < frames.length; at++) {
      let { x } = frames[at];
      for (let node = profile.firstChild[frames[at].node]; node; node = profile.nextSibling[node]) {
        const span = (total[node] / total[focus]) * width;
        if (span >= NARROWEST_FRAME) frames.push({ node, depth: frames[at].depth + 1, x, width: span });
        x += span;
      }
    }
    return frames;
  }

  #palette() {
    const [saturation, lightness] = ["saturation", "lightness"].map((name) => parseFloat(themeValue(name)));
    return (fn) => {
      const hue = HUES[this.functions.kind[fn]];
      const jitter = (Math.imul(fn + 1, 0x9e3779b1) >>> 0) / 2 ** 32 - 0.5;
      return `hsl(${(hue ?? 222) + 22 * jitter} ${hue ? saturation : 10}% ${lightness + 7 * jitter}%)`;
    };
  }

  draw() {
    if (!this.sums) return;
    const canvas = $("flame");
    const { profile } = this.sums;
    const width = canvas.clientWidth;
    this.frames = this.#layOut(width);
    const height = ((this.frames.at(-1)?.depth ?? 0) + 1) * FRAME_HEIGHT;
    canvas.style.height = `${height}px`;
    const context = prepareCanvas(canvas, width, height);
    const [colourOf, match, root, ink] = [this.#palette(), ...["match", "line", "frame-text"].map(themeValue)];
    context.font = `12px ${themeValue("sans")}`;
    for (const frame of this.frames) {
      const fn = profile.function[frame.node];
      const isMatch = frame.node && this.matches?.[fn];
      const [y, span] = [frame.depth * FRAME_HEIGHT, frame.width - (frame.width > 3 ? 1 : 0.2)];
      context.globalAlpha = (this.matches && !isMatch) || frame.isAbove ? 0.5 : 1;
      context.fillStyle = isMatch ? match : frame.node ? colourOf(fn) : root;
      if (span < 8) {
        context.fillRect(frame.x, y, span, FRAME_HEIGHT - 1);
        continue;
      }
      context.beginPath();
      context.roundRect(frame.x, y, span, FRAME_HEIGHT - 1, 3);
      context.fill();
      if (span < 30) continue;
      context.fillStyle = ink;
      context.fillText(fittedText(context, frame.node ? this.functions.short[fn] : "all", span - 10), frame.x + 6, y + 14);
    }
    $("empty").hidden = this.frames.length > 0;
    const name = this.functions.short[profile.function[this.focus]];
    $("focus").textContent = this.focus ? `Esc zooms out of ${name}` : "Click a frame to zoom";
  }
}

function fittedText(context, text, room) {
  const { width } = context.measureText(text);
  return width <= room ? text : `${text.slice(0, Math.max(1, Math.floor((text.length * (room - 12)) / width)))}…`;
}

