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
