// The functions of the selection, heaviest first.

const TABLE_ROWS = 100;

class FunctionTable {
  constructor(functions, describe, onPick) {
    Object.assign(this, { functions, describe, onPick, order: "own" });
    this.headings = document.querySelectorAll("[data-order]");
    for (const heading of this.headings) {
      heading.onclick = () => {
        this.order = heading.dataset.order;
        this.show(this.sums, this.matches, this.mark);
      };
    }
    $("functions").onpointerleave = (event) => showTip(event, null);
  }

  // `mark` goes before each figure.
  show(sums, matches, mark) {
    Object.assign(this, { sums, matches, mark });
    const { own, total } = sums.functions;
    const key = sums.functions[this.order];
    const shown = [];
    total.forEach((weight, fn) => weight > 0 && (!matches || matches[fn]) && shown.push(fn));
    shown.sort((a, b) => key[b] - key[a] || total[b] - total[a] || own[b] - own[a]);
    $("functions").replaceChildren(...shown.slice(0, TABLE_ROWS).map((fn) => this.#row(fn, own[fn], total[fn])));
    if (shown.length > TABLE_ROWS) {
      const rest = element("td", "quiet", `${count(shown.length - TABLE_ROWS)} more; search to find them`);
      $("functions").append(element("tr", "", element("td"), element("td"), rest));
    }
    for (const heading of this.headings) heading.ariaPressed = heading.dataset.order === this.order;
  }

  #row(fn, own, total) {
    const { short, module, kind } = this.functions;
    const figures = [own, total].map((weight) => element("td", "", this.mark + percent(weight / this.sums.whole)));
    figures[0].style.setProperty("--share", percent(own / this.sums.whole));
    const name = [element("i", kind[fn]), element("button", "", short[fn]), element("small", "", module[fn])];
    const row = element("tr", "", ...figures, element("td", "", ...name));
    row.onclick = () => this.onPick(fn);
    row.onpointermove = (event) => showTip(event, this.describe(fn, own, total));
    return row;
  }
}

