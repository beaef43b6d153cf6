// One chart. uPlot draws the lines; the pointer is handled here, alike for a mouse, a finger and the keyboard.

const DRAG_PIXELS = 8; // less is a click by an unsteady hand

// The step that the charts of one axis all show. In the chart that it is over, its height or else a label picks a line.
let pointer = null;

function pointAt(wanted) {
  pointer = wanted;
  for (const chart of charts.values()) chart.showValues();
}

const cssColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

// The URL has each hidden line as its chart's title and its label.
const hiddenLines = () => place().hide?.split("\n") ?? [];

class Chart {
  constructor(spec) {
    this.spec = spec;
    this.format = spec.format ?? number;
    [this.legend, this.step, this.overlay] = ["legend", "step dim", "overlay"].map((name) => make("div", name));
    this.box = Object.assign(make("div", "plot"), { tabIndex: 0, role: "group", ariaLabel: spec.title });
    this.box.setAttribute("aria-describedby", "chart-keys");
    this.spoken = Object.assign(make("div", "spoken"), { ariaLive: "polite" });
    const title = Object.assign(make("h3", "", spec.title), { title: spec.help });
    this.card = make(
      "div",
      `card chart ${spec.large ? "large" : ""}`,
      make("div", "line", title, this.step),
      this.legend,
      this.box,
      this.spoken,
    );
    const fit = () => {
      // At one width a legend only grows, or the charts would jump under the pointer.
      if (this.width !== this.box.clientWidth) this.legend.style.minHeight = "";
      this.width = this.box.clientWidth;
      this.legend.style.minHeight = `${this.legend.offsetHeight}px`;
      this.plot?.setSize(this.size());
    };
    this.resizing = new ResizeObserver(() => requestAnimationFrame(() => this.card.isConnected && fit()));
    this.resizing.observe(this.legend);
    this.resizing.observe(this.box);
    this.listen();
  }

  size() {
    return { width: this.box.clientWidth, height: this.box.clientHeight };
  }

  listen() {
    const { overlay, box, spec } = this;
    const at = ({ clientX, clientY }) => {
      const { left, top, width } = overlay.getBoundingClientRect(),
        [first, last] = this.range;
      const step = first + (last - first) * Math.min(Math.max((clientX - left) / width, 0), 1);
      return { kind: spec.kind, chart: this, step, x: clientX, value: this.plot.posToVal(clientY - top, "y") };
    };
    overlay.onpointerdown = (event) => {
      if (event.button) return;
      overlay.setPointerCapture(event.pointerId);
      pointAt((this.pressed = at(event)));
    };
    overlay.onpointermove = (event) => pointAt(at(event));
    overlay.onpointerup = (event) => {
      const dragged = this.dragged(),
        isClick = this.pressed && !dragged;
      this.pressed = null;
      if (dragged) zoomTo(...dragged);
      // A finger can't hover, so its tap shows the values, and the button with the step leads on.
      else if (isClick && event.pointerType !== "touch") this.open();
    };
    overlay.onpointercancel = () => pointAt((this.pressed = null));
    overlay.onpointerleave = (event) => event.pointerType === "touch" || pointAt(null);
    box.onkeydown = (event) => this.press(event);
    box.onblur = () => pointer?.chart === this && pointer.value == null && pointAt(null);
  }

  press(event) {
    const [first, last] = this.range;
    const page = Math.max((last - first) / 10, 1);
    const action = {
      Enter: () => this.open(),
      ArrowLeft: () => this.move(-1),
      ArrowRight: () => this.move(1),
      PageUp: () => this.move(-page),
      PageDown: () => this.move(page),
      Home: () => this.move(first - last),
      End: () => this.move(last - first),
      ArrowUp: () => this.chooseLine(-1),
      ArrowDown: () => this.chooseLine(1),
      "+": () => this.zoom(1 / 2),
      "=": () => this.zoom(1 / 2),
      "-": () => this.zoom(2),
      0: () => go({ zoom: null }),
    }[event.key];
    const isForScrolling = ["ArrowUp", "ArrowDown"].includes(event.key) && this.lines.length < 2;
    if (!action || isForScrolling || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
    const point = this.nearest();
    fill(this.spoken, point && `${point.line.label} ${this.format(point.value)} at step ${number(point.step)}`);
  }

  pointTo(step, label) {
    pointAt({ kind: this.spec.kind, chart: this, step, label });
  }

  // Goes to the point that is nearest to so many steps away, on the chosen line if there is one.
  move(steps) {
    const now = this.nearest()?.step;
    const label = pointer?.chart === this ? pointer.label : undefined;
    const lines = this.lines.filter((line) => label === undefined || line.label === label);
    const ahead = lines.flatMap((line) => this.inRange(line.points)).filter(({ step }) => (step - now) * steps > 0);
    if (ahead.length) this.pointTo(least(ahead, ({ step }) => Math.abs(step - now - steps)).step, label);
  }

  chooseLine(way) {
    const { step, line } = this.nearest() ?? {};
    const inView = this.lines.filter((each) => this.inRange(each.points).length);
    const next = inView.at((inView.indexOf(line) + way) % inView.length);
    if (!next) return;
    this.pointTo(least(this.inRange(next.points), (point) => Math.abs(point.step - step)).step, next.label);
  }

  // The chosen step stays where it is.
  zoom(factor) {
    const [first, last] = this.range;
    const middle = this.nearest()?.step ?? last;
    const [, end] = allSteps("training");
    const width = Math.min(Math.max(Math.round((last - first) * factor), 2), end);
    const from = Math.max(Math.min(Math.round(middle - (middle - first) * factor), end - width), 0);
    if (!this.spec.kind) zoomTo(from, from + width);
  }

  dragged() {
    const isFar = this.pressed && pointer && Math.abs(pointer.x - this.pressed.x) >= DRAG_PIXELS;
    return isFar && !this.spec.kind && [pointer.step, this.pressed.step].sort((a, b) => a - b);
  }

  optionsFor(lines) {
    const axis = {
      stroke: () => cssColour("--dim"),
      font: "11px system-ui, sans-serif",
      ticks: { show: false },
      gap: 4,
    };
    const whole = [...Array(10).keys()].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
    const compact = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 6 });
    const ticks = (format) => (_, values) =>
      values.map((value) => (Math.abs(value) >= 1e4 && Math.abs(value) < 1e15 ? compact(value) : format(value)));
    const seriesOf = ({ colour, sparse, peak }, index, faint) => ({
      stroke: () => cssColour(colour),
      alpha: faint ? 0.3 : peak ? 0.6 : 1,
      width: faint || peak ? 1 : 1.75,
      spanGaps: true,
      points: {
        show: () => this.lines[index].points.length < (sparse ? 60 : 3),
        size: 6,
        fill: () => cssColour(colour),
      },
    });
    const grid = { stroke: () => cssColour("--line"), width: 1 };
    return {
      legend: { show: false },
      cursor: { show: false },
      select: { show: false },
      padding: [10, 20, 0, 0],
      scales: { x: { time: false, range: () => this.range }, y: { range: () => this.valueRange() } },
      axes: [
        { ...axis, size: 24, space: 55, incrs: whole, grid: { show: false }, values: ticks(number) },
        { ...axis, size: 50, space: 26, grid, values: ticks(this.format) },
      ],
      series: [
        {},
        ...lines.flatMap((line, index) =>
          (line.smooth ? [true, false] : [false]).map((faint) => seriesOf(line, index, faint)),
        ),
      ],
      hooks: { draw: [(plot) => this.drawErrors(plot)] },
    };
  }

  inRange(points) {
    return points.filter(({ step }) => step >= this.range[0] && step <= this.range[1]);
  }

  valueRange() {
    const all = this.lines.flatMap((line) => line.points),
      shown = this.inRange(all);
    const ends = (shown.length > 1 ? shown : all).flatMap(({ value, error }) => [value - error, value + error]);
    const [bottom, top] = ends.some(Boolean) ? uPlot.rangeNum(Math.min(...ends), Math.max(...ends), 0.1, true) : [0, 1];
    return [bottom, this.format === percent ? Math.min(top, 1) : top];
  }

  drawErrors(plot) {
    const { ctx } = plot,
      cap = 3 * devicePixelRatio;
    ctx.save();
    for (const { points, colour } of this.lines) {
      Object.assign(ctx, { strokeStyle: cssColour(colour), lineWidth: devicePixelRatio }).beginPath();
      for (const { step, value, error } of this.inRange(points).filter((point) => point.error)) {
        const x = plot.valToPos(step, "x", true);
        const [low, high] = [value - error, value + error].map((end) => plot.valToPos(end, "y", true));
        ctx.rect(x, low, 0, high - low);
        for (const y of [low, high]) ctx.rect(x - cap, y, 2 * cap, 0);
      }
      ctx.stroke();
    }
    ctx.restore();
  }

  keyOf({ label }) {
    return `${this.spec.title}: ${label}`;
  }

  // Hiding the last line that is left shows all again.
  toggle(line) {
    const own = this.allLines.map((each) => this.keyOf(each));
    const others = hiddenLines().filter((key) => !own.includes(key));
    const hidden = this.allLines.filter((each) => this.isShown(each) === (each.label === line.label));
    const keys = hidden.length < own.length ? hidden.map((each) => this.keyOf(each)) : [];
    go({ hide: [...others, ...keys].join("\n") || null }, "replaceState");
  }

  isShown(line) {
    return this.lines.includes(line);
  }

  draw(allLines, marks, range) {
    const wanted = allLines.filter((line) => !hiddenLines().includes(this.keyOf(line)));
    const lines = wanted.length ? wanted : allLines;
    const shape = JSON.stringify(lines.map((line) => [line.colour, line.smooth]));
    Object.assign(this, { allLines, lines, marks, range });
    const data = uPlot.join(
      lines.map(({ steps, values, smooth }) => [steps, values, ...(smooth ? [smoothed(values)] : [])]),
    );
    if (shape === this.shape) {
      this.plot.setData(data);
    } else {
      this.plot?.destroy();
      this.legend.style.minHeight = "";
      Object.assign(this, { shape, plot: new uPlot({ ...this.optionsFor(lines), ...this.size() }, data, this.box) });
      this.plot.over.append(this.overlay);
    }
    this.showValues();
  }

  // Each line's point at the pointer, or else its last in view. A run has none at a step that it never took.
  picked() {
    const isPointed = pointer && pointer.kind === this.spec.kind;
    const wanted = isPointed ? pointer.step : this.range[1];
    return this.lines.map((line) => {
      const points = isPointed && Math.round(wanted) > line.end ? [] : this.inRange(line.points);
      const away = (point) => Math.abs(point.step - wanted),
        point = least(points, away);
      return point && { ...point, line, away: away(point) };
    });
  }

  nearest() {
    const picked = this.picked().filter(Boolean),
      step = least(picked, (point) => point.away)?.step;
    const isPointed = pointer?.chart === this;
    const ofTheLine = isPointed && picked.find((point) => point.line.label === pointer.label);
    if (ofTheLine) return ofTheLine;
    const above = (point) => (isPointed && pointer.value != null ? Math.abs(point.value - pointer.value) : 0);
    return least(
      picked.filter((point) => point.step === step),
      above,
    );
  }

  open() {
    const { step, line } = this.nearest() ?? {};
    if (!line || this.spec.kind) return;
    const { order } = place(); // an order by reward would mix in the earlier steps
    readEpisodes({ ...line.filter, step, order, first_step: order && Math.max(step - line.width + 1, 0) }, line.run);
  }

  showValues() {
    const { step, line: nearestLine } = this.nearest() ?? {};
    const [first, last] = this.range;
    const picked = this.picked();
    const entry = (line) => {
      const point = picked[this.lines.indexOf(line)];
      const value = this.isShown(line) && [
        make("b", "", this.format(point?.value)),
        point?.error > 0 && ` ${plusMinus(point.error)}`,
        point && point.step !== step && ` at step ${number(point.step)}`,
      ];
      const name = [dot(line.colour), line.label];
      if (this.allLines.length < 2) return make("span", "", name, line.label && " ", value);
      const toggle = button("link switch", name, () => this.toggle(line));
      Object.assign(toggle, { ariaPressed: this.isShown(line), title: "Show or hide this line" });
      return make("span", line === nearestLine ? "nearest" : "", toggle, " ", value);
    };
    fill(this.legend, this.allLines.map(entry));
    this.card.classList.toggle("pointed", pointer?.chart === this);
    const text = `step ${number(step)}`;
    fill(this.step, step != null && (this.spec.kind ? text : button("link", text, () => this.open())));
    const band = (classes, from, to = from, label = "") => {
      const element = make(
        "div",
        `${classes} ${from > (first + last) / 2 ? "late" : ""}`,
        label && make("span", "", label),
      );
      const share = (steps) => `${(100 * steps) / (last - first)}%`;
      Object.assign(element.style, { left: share(from - first), width: share(to - from) });
      return element;
    };
    fill(
      this.overlay,
      this.inRange(this.marks).map((mark) => band(`mark ${mark.tone}`, mark.step, mark.step, mark.label)),
      pointer && pointer.kind === this.spec.kind && step != null && band("mark", step),
      this.dragged() && band("selection", ...this.dragged()),
    );
  }

  remove() {
    this.resizing.disconnect();
    this.plot.destroy();
  }
}
