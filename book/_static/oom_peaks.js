// The peaks that "Will it fit?" shows, in bytes. Each task gives one for each of its fixes.
const oomPeaks = (() => {
  const product = (sides) => sides.reduce((a, b) => a * b);
  const peakOf = (terms, voxels, classes) =>
    Math.max(...terms.map(([fixed, each, perClass]) => fixed + voxels * (each + classes * perClass)));

  function training(network, { patch, batch, classes, dtype }) {
    const peak = ([fix, terms]) => [fix, peakOf(terms, batch * product(patch), classes)];
    return Object.fromEntries(Object.entries(network.terms[dtype]).map(peak));
  }

  /** A sliding window, resampling and an argmax. torchdiet/prediction has the code of the fixes. */
  function prediction({ windows }, { patch, scan, resampled, batch, classes, chunk, dtype }) {
    const bytes = dtype === "float32" ? 4 : 2;
    const padded = scan.map((side, axis) => Math.max(side, patch[axis]));
    const isResampled = scan.some((side, axis) => side !== resampled[axis]);
    const [inWindows, inResult] = [batch * product(patch), product(resampled)];
    const parameters = (windows.parameters * bytes) / 4;
    const network = (outputs) => (peakOf(windows.terms, inWindows, outputs) * bytes) / 4;

    // The usual buffer has the network's type, and one more channel for the weights.
    const logits = bytes * classes * product(padded);
    const blending = network(classes) + logits + bytes * product(padded);
    const [enlarged, indices] = [bytes * classes * inResult, 8 * inResult]; // argmax gives int64
    const usual = isResampled ? enlarged + Math.max(logits, indices) : logits + indices;

    // The fixes copy a chunk of slices into float32, beside one slice of the chunk before it.
    // Resampling a chunk takes up to three more tensors of that size.
    const slab = (axis, length) => {
      const slice = (classes * product(scan)) / scan[axis];
      return 4 * slice * (1 + Math.min(length, Math.max(1, Math.floor(chunk / slice))));
    };
    const labelling = parameters + (isResampled ? 3 * 4 * chunk : 0);

    // `predict` rolls along the axis that has room for the most windows.
    const lengths = scan.map((side, axis) => side / patch[axis]);
    const axis = lengths.indexOf(Math.max(...lengths));
    const channels = Math.min(classes, windows.features);
    const buffer = (4 * (channels + 1) * patch[axis] * product(padded)) / padded[axis];
    const working = Math.max(
      network(channels < classes ? 0 : classes),
      labelling + bytes * channels * inWindows,
    );

    const input = bytes * product(scan);
    const fromLogits = logits + slab(0, scan[0]) + labelling + inResult;
    return {
      plain: input + Math.max(blending, parameters + usual),
      labels_from_logits: input + Math.max(blending, fromLogits),
      predict: input + buffer + slab(axis, patch[axis]) + working + inResult,
    };
  }

  return { training, prediction };
})();
