// For each comparison and step: every tensor's error over what is allowed, on a logarithmic axis.
const WIDTH = 1200, HEIGHT = 190, LEFT = 60, TOP = 24, BOTTOM = 10, LOWEST = -4, HIGHEST = 6;

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const isWrong = ([, , , error, allowed]) => error === null || error > allowed;
const describe = ([, , name, error, allowed]) =>
  `${name}: off by ${error === null ? "infinity" : error.toExponential(2)}, ${allowed.toExponential(2)} allowed`;

function plot(tensors) {
  const y = (power) => TOP + (HEIGHT - TOP - BOTTOM) * (HIGHEST - Math.min(Math.max(power, LOWEST), HIGHEST)) / (HIGHEST - LOWEST);
  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "errors over what is allowed" });
  for (let power = LOWEST; power <= HIGHEST; power += 2)
    svg.append(shape("line", { x1: LEFT, x2: WIDTH, y1: y(power), y2: y(power), class: power ? "" : "limit" }),
      shape("text", { x: LEFT - 6, y: y(power) + 4, "text-anchor": "end" }, power ? `1e${power}` : "allowed"));
  const kinds = [...new Set(tensors.map((tensor) => tensor[1]))];
  const LEAST = 90, spare = WIDTH - LEFT - LEAST * kinds.length;
  let left = LEFT;
  for (const kind of kinds) {
    const own = tensors.filter((tensor) => tensor[1] === kind), width = LEAST + spare * own.length / tensors.length;
    svg.append(shape("line", { x1: left, x2: left, y1: 4, y2: HEIGHT - BOTTOM }), shape("text", { x: left + 5, y: 14 }, kind));
    own.forEach((tensor, index) => {
      const [, , , error, allowed] = tensor;
      const power = error === null ? HIGHEST : error ? Math.log10(error / allowed) : LOWEST;
      const place = { cx: left + width * (index + 0.5) / own.length, cy: y(power), r: 3 };
      svg.append(shape("circle", { ...place, class: isWrong(tensor) ? "failed" : "passed" }, shape("title", {}, describe(tensor))));
    });
    left += width;
  }
  return svg;
}

for (const { id, backend, size, tensors, not_compared } of data.errors) {
  $("plots").append(make("h2", {}, `${id}, on ${size} of ${backend}`),
    make("p", {}, "Each dot is a tensor's error over what is allowed, in the order of the model. Point at one for its name."));
  for (const step of new Set(tensors.map((tensor) => tensor[0]))) {
    const own = tensors.filter((tensor) => tensor[0] === step), wrong = own.filter(isWrong);
    $("plots").append(make("h3", {}, `step ${step}: ${wrong.length} of ${own.length} differ`), plot(own));
    if (wrong.length)
      $("plots").append(make("details", {}, make("summary", {}, "those that differ"),
        make("ul", {}, ...wrong.slice(0, PAGE).map((tensor) => make("li", {}, describe(tensor))))));
  }
  $("plots").append(...not_compared.map((what) => make("small", {}, `not compared: ${what}`)));
}

// For each collective: bus bandwidth and latency by size, a line for each run, on logarithmic axes.
function curves(lines, value, unit) {
  const W = 600, H = 220, points = lines.flat().filter((timing) => value(timing) > 0);
  const svg = shape("svg", { viewBox: `0 0 ${W} ${H}`, role: "img", "aria-label": `${unit} by size` });
  if (!points.length) return svg;
  const range = (values) => [Math.floor(Math.min(...values)), Math.floor(Math.max(...values)) + 1];
  const [left, right] = range(points.map((timing) => Math.log2(timing.bytes)));
  const [low, high] = range(points.map((timing) => Math.log10(value(timing))));
  const x = (power) => LEFT + (W - LEFT - 20) * (power - left) / (right - left);
  const y = (power) => H - 24 - (H - 48) * (power - low) / (high - low);
  svg.append(shape("text", { x: LEFT, y: 14 }, unit));
  for (let power = low; power <= high; power++)
    svg.append(shape("line", { x1: LEFT, x2: W - 20, y1: y(power), y2: y(power) }),
      shape("text", { x: LEFT - 6, y: y(power) + 4, "text-anchor": "end" }, `${+(10 ** power).toPrecision(1)}`));
  for (let power = left; power <= right; power += 4)
    svg.append(shape("text", { x: x(power), y: H - 6, "text-anchor": "middle" },
      `${2 ** (power % 10)} ${["B", "KiB", "MiB", "GiB", "TiB"][Math.floor(power / 10)]}`));
  lines.forEach((line, index) => {
    const shown = line.filter((timing) => value(timing) > 0);
    const place = (timing) => [x(Math.log2(timing.bytes)), y(Math.log10(value(timing)))];
    svg.append(shape("g", { color: hue(index) },
      shape("polyline", { points: shown.map(place).join(" "), fill: "none", stroke: "currentColor" }),
      ...shown.map((timing) => shape("circle", { cx: place(timing)[0], cy: place(timing)[1], r: 3 },
        shape("title", {}, `${timing.bytes} bytes: ${value(timing).toPrecision(3)} ${unit}`)))));
  });
  return svg;
}

const hue = (index) => `hsl(${210 + 137 * index} 70% 50%)`;
for (const collective of new Set(data.timings.map((timing) => timing.collective))) {
  const lines = [], nameOf = (timing) => `${timing.size} of ${timing.backend}, ${timing.dtype}`;
  for (const timing of data.timings.filter((each) => each.collective === collective)) {
    const last = lines.at(-1)?.at(-1);
    last && nameOf(last) === nameOf(timing) && last.bytes < timing.bytes ? lines.at(-1).push(timing) : lines.push([timing]);
  }
  $("plots").append(make("h2", {}, collective),
    make("p", {}, ...lines.map((line, index) => make("span", { style: `color: ${hue(index)}` }, `${nameOf(line[0])}. `))),
    make("div", { className: "pair" }, curves(lines, (t) => t.bus_bytes / t.latency / 1e9, "bus bandwidth, GB/s"),
      curves(lines, (t) => t.latency * 1e6, "latency, us")));
}

// For each dry run and rank: device memory through a step, stacked by kind.
const gibibytes = (bytes) => `${+(bytes / 2 ** 30).toPrecision(4)} GiB`;
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

function stacked({ kinds, points, capacity }, peak) {
  const H = 260, EDGE = 80, limit = capacity && capacity < 2 * peak ? capacity : 0, top = Math.max(peak, limit, 1) * 1.05;
  const x = (index) => EDGE + (WIDTH - EDGE) * index / Math.max(points.length - 1, 1), y = (bytes) => H - 6 - (H - 12) * bytes / top;
  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${H}`, role: "img", "aria-label": "device memory through a step" });
  const edge = (layers) => points.map((point, index) => `${x(index)},${y(sum(point.slice(0, layers)))}`);
  kinds.forEach((kind, layer) => svg.append(shape("polygon",
    { points: [...edge(layer + 1), ...edge(layer).reverse()].join(" "), fill: hue(layer) }, shape("title", {}, kind))));
  for (const bytes of [0, peak / 2, peak])
    svg.append(shape("line", { x1: EDGE, x2: WIDTH, y1: y(bytes), y2: y(bytes) }),
      shape("text", { x: EDGE - 6, y: y(bytes) + 4, "text-anchor": "end" }, gibibytes(bytes)));
  if (limit) svg.append(shape("line", { x1: EDGE, x2: WIDTH, y1: y(limit), y2: y(limit), class: "limit" }));
  return svg;
}

const plotted = new Set();
for (const use of data.memory) {
  const peak = Math.max(0, ...use.points.map(sum)), name = `${use.id}, on ${use.size} ranks`;
  const isFirst = !plotted.has(name), heading = `rank ${use.rank}: a peak of ${gibibytes(peak)} ${use.moment}`.trim();
  if (isFirst)
    $("plots").append(make("h2", {}, name),
      make("p", {}, "Device memory through the step with the peak, in the order of allocations: ",
        ...use.kinds.map((kind, layer) => make("span", { style: `color: ${hue(layer)}` }, `${kind}. `)),
        use.capacity ? `The device has ${gibibytes(use.capacity)}.` : ""));
  plotted.add(name);
  $("plots").append(make("details", { open: isFirst }, make("summary", {}, heading), stacked(use, peak)));
}
