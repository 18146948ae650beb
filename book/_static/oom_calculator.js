// "Will it fit?" The build writes the figures into the page: see torchdiet/publish/extensions/calculator.py.
document.addEventListener("DOMContentLoaded", () => {
  const GiB = 2 ** 30;
  // What a prediction leaves out. The page states both, and that they are allowances.
  const CONTEXT = 1.5 * GiB;
  const WORKSPACE_SHARE = 0.2;
  const FIXES = {
    plain: "Plain PyTorch",
    dice_loss: "With dice_loss",
    slabwise: "With dice_loss and slabwise",
    labels_from_logits: "With labels_from_logits",
    predict: "With predict",
  };
  const TITLES = {
    training: "The predicted peak of a training step",
    prediction: "The predicted peak while the scan gets its labels",
  };
  const OUTCOMES = { fits: "✓ Should fit", close: "? Too close to call", over: "✗ Will not fit" };

  const figures = JSON.parse(document.getElementById("fit-figures").textContent);
  const { torch, limits, chunk, networks } = figures;
  const [form, result] = ["fit-form", "fit-result"].map((id) => document.getElementById(id));
  const fields = form.elements;
  const sides = [fields.depth, fields.height, fields.width];
  const scanSides = [fields.scanDepth, fields.scanHeight, fields.scanWidth];
  const resultSides = [fields.resultDepth, fields.resultHeight, fields.resultWidth];
  const forPrediction = [...scanSides, ...resultSides];
  const ranges = new Map([
    ...sides.map((field) => [field, limits.side]),
    ...forPrediction.map((field) => [field, limits.scanSide]),
    [fields.batch, limits.batch],
    [fields.classes, limits.classes],
    [fields.capacity, [1, 512]],
  ]);

  const voxelsInPatch = () => sides.reduce((product, side) => product * side.valueAsNumber, 1);
  const size = (bytes) => {
    const gib = bytes / GiB;
    return `${gib < 99.95 ? gib.toPrecision(3) : Math.round(gib).toLocaleString("en")} GiB`;
  };

  /** What is wrong with a field, as a sentence, or nothing. */
  function problemWith(field, network) {
    const [least, most] = ranges.get(field);
    const [value, name] = [field.valueAsNumber, field.labels[0].firstChild.textContent.trim()];
    const whole = field !== fields.capacity;
    if (!(value >= least && value <= most) || (whole && !Number.isInteger(value))) {
      return `${name} must be a ${whole ? "whole " : ""}number from ${least} to ${most}.`;
    }
    if (sides.includes(field) && value % network.multiple) {
      const below = value - (value % network.multiple);
      return (
        `${name} must be a multiple of ${network.multiple} for ${network.label}. ` +
        `Try ${below} or ${below + network.multiple}.`
      );
    }
  }

  function problems(network) {
    const found = [...ranges.keys()].flatMap((field) => {
      const problem = field.labels[0].hidden ? undefined : problemWith(field, network);
      field.setAttribute("aria-invalid", Boolean(problem));
      return problem ?? [];
    });
    if (!found.length && voxelsInPatch() < limits.leastVoxels) {
      const side = Math.round(Math.cbrt(limits.leastVoxels));
      found.push(
        `The patch is too small for this calculator. It needs as many voxels as ${side} × ` +
          `${side} × ${side}. For a smaller one, use the Python below.`,
      );
    }
    return found;
  }

  function row(fix, peak, capacity, scale) {
    const extra = CONTEXT + WORKSPACE_SHARE * peak;
    const outcome = peak + extra <= capacity ? "fits" : peak < capacity ? "close" : "over";
    const parts = [oomPart(fix, peak / scale), oomPart("outside", extra / scale)];
    const element = oomElement(
      "div",
      "fit-row",
      oomElement(
        "div",
        "fit-words",
        oomElement("span", "", `${FIXES[fix]}: `, oomElement("strong", "", size(peak))),
        oomElement("strong", "", OUTCOMES[outcome]),
      ),
      oomElement("div", "oom-bar oom-thin", ...parts, oomMark(capacity / scale)),
    );
    Object.assign(element.dataset, { fix, outcome, bytes: Math.round(peak) });
    return element;
  }

  function prediction(network) {
    const numbers = (some) => some.map((field) => field.valueAsNumber);
    const [patch, scan, resampled] = [sides, scanSides, resultSides].map(numbers);
    const [batch, classes] = numbers([fields.batch, fields.classes]);
    const job = { patch, scan, resampled, batch, classes, chunk, dtype: fields.dtype.value };
    const capacity = fields.capacity.valueAsNumber * GiB;
    const peaks = Object.entries(oomPeaks[fields.task.value](network, job));
    const most = Math.max(...peaks.map(([, peak]) => peak));
    const scale = Math.max(1.02 * capacity, CONTEXT + (1 + WORKSPACE_SHARE) * most);
    const key = (kind, words) =>
      oomElement("li", "", oomElement("span", `oom-swatch oom-${kind}`), words);
    return [
      oomElement("p", "oom-title", TITLES[fields.task.value]),
      ...peaks.map(([fix, peak]) => row(fix, peak, capacity, scale)),
      oomElement(
        "ul",
        "oom-legend",
        key("outside", "Room for context and workspace"),
        key("limit", `Your GPU: ${fields.capacity.valueAsNumber} GiB`),
      ),
      oomElement("p", "oom-note", `Predicted from fake tensors with torch ${torch}, not measured.`),
    ];
  }

  function update() {
    const network = networks[fields.network.value];
    for (const field of forPrediction) field.labels[0].hidden = fields.task.value !== "prediction";
    const refusals = problems(network).map((text) => oomElement("p", "fit-problem", text));
    const content = refusals.length ? refusals : prediction(network);
    result.replaceChildren(oomElement("div", "oom-card", ...content));
  }

  for (const [name, { label }] of Object.entries(networks)) {
    fields.network.append(new Option(label, name));
  }
  for (const [field, [min, max]] of ranges) Object.assign(field, { min, max });
  form.addEventListener("input", ({ target }) => {
    if (target === fields.gpu && target.value) fields.capacity.value = target.value;
    if (target === fields.capacity) fields.gpu.value = "";
    update();
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  form.hidden = false;
  window.addEventListener("pageshow", update); // the browser may have restored the fields
});
