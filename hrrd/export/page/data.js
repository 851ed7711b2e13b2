// The recording, and sums over it. Times are in steps of the timeline, from its start.

const ARRAY_TYPES = { u1: Uint8Array, u2: Uint16Array, u4: Uint32Array, f4: Float32Array };

async function inflate(base64) {
  const text = atob(base64);
  const packed = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) packed[at] = text.charCodeAt(at);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

function readArray(planes, reference) {
  if (!reference) return null;
  const [kind, offset, length] = reference;
  const values = new ARRAY_TYPES[kind](length);
  const bytes = new Uint8Array(values.buffer);
  const width = values.BYTES_PER_ELEMENT;
  for (let plane = 0; plane < width; plane++) {
    for (let at = 0; at < length; at++) bytes[at * width + plane] = planes[offset + plane * length + at];
  }
  return values;
}

async function loadRecording() {
  const recording = JSON.parse($("document").textContent);
  const planes = await inflate($("arrays").textContent);
  const read = (reference) => readArray(planes, reference);
  for (const lane of recording.lanes) lane.values = read(lane.values);
  if (recording.gpu) recording.gpu.busy = read(recording.gpu.busy);
  const { name, short } = recording.functions;
  recording.functions.short = short.map((text, at) => text || name[at]);
  recording.functions.searched = name.map((text, at) => `${text} ${recording.functions.module[at]}`.toLowerCase());
  for (const [kind, stored] of Object.entries(recording.profiles)) {
    recording.profiles[kind] = new Profile(stored, read, name);
  }
  recording.timeAt = (step) => recording.startMs + (step * recording.stepNs) / 1e6;
  return recording;
}

// A call tree, in which a caller comes before its callees, and rows that each point at a node.
class Profile {
  constructor(stored, read, names) {
    for (const key of ["parent", "function", "outermost", "waiter", "end", "span", "thread", "node"]) {
      this[key] = read(stored[key]);
    }
    this.shares = { idle: read(stored.shares.idle), busy: read(stored.shares.busy) };
    this.values = new Map(stored.values.map(([name, reference]) => [name, read(reference)]));
    this.functionCount = names.length;
    this.#linkByName(names);
  }

  #linkByName(names) {
    const rank = new Uint32Array(names.length);
    const byName = Array.from(names.keys()).sort((a, b) => (names[a] < names[b] ? -1 : +(names[a] > names[b])));
    byName.forEach((fn, place) => (rank[fn] = place));
    const nodes = Uint32Array.from(this.parent.keys()).subarray(1);
    nodes.sort((a, b) => rank[this.function[b]] - rank[this.function[a]]);
    this.firstChild = new Uint32Array(this.parent.length);
    this.nextSibling = new Uint32Array(this.parent.length);
    for (const node of nodes) {
      this.nextSibling[node] = this.firstChild[this.parent[node]];
      this.firstChild[this.parent[node]] = node;
    }
  }

  // Each node's and each function's own and total weight within a selection.
  sum(weight, { range, threads, phase }) {
    const { end, span, thread, node, parent } = this;
    const values = this.values.get(weight);
    const shares = this.shares[phase];
    const [from, to] = range ?? [-Infinity, Infinity];
    const isChosen = threads && new Uint8Array(2 ** 16);
    threads?.forEach((number) => (isChosen[number] = 1));
    const own = new Float64Array(parent.length);
    for (let row = 0; row < end.length; row++) {
      if (end[row] < from || (isChosen && !isChosen[thread[row]])) continue;
      let part = 1;
      if (span && span[row]) part = (Math.min(end[row], to) - Math.max(end[row] - span[row], from)) / span[row];
      else if (end[row] >= to) continue;
      if (part > 0) own[node[row]] += values[row] * part * (shares ? shares[row] / 255 : 1);
    }
    const total = own.slice();
    const functions = { own: new Float64Array(this.functionCount), total: new Float64Array(this.functionCount) };
    for (let at = parent.length - 1; at > 0; at--) {
      total[parent[at]] += total[at];
      functions.own[this.function[this.waiter ? this.waiter[at] : at]] += own[at];
      if (this.outermost[at]) functions.total[this.function[at]] += total[at];
    }
    return { profile: this, own, total, functions, whole: total[0] };
  }

  // The weight of the stacks that hold any matching function.
  matchedWeight(sums, matches) {
    const isInside = new Uint8Array(this.parent.length);
    let weight = 0;
    for (let at = 1; at < isInside.length; at++) {
      isInside[at] = isInside[this.parent[at]] || matches[this.function[at]];
      if (isInside[at]) weight += sums.own[at];
    }
    return weight;
  }
}

