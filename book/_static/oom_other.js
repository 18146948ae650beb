// What to say about text that holds no message with a GPU's figures.
const oomOther = (() => {
  const CHECK_THE_GPU =
    "Run nvidia-smi. If another process fills the GPU, stop it or choose another GPU. If your " +
    "own process fills it, try a smaller batch.";

  // The first match wins. The patterns see text in lower case with no spaces, from oom_parse.js.
  const KINDS = [
    [
      /mpsbackendoutofmemory/,
      "This error is from Apple's GPU (MPS), not from CUDA",
      "A Mac's GPU shares the computer's RAM, so close other programs, and use a smaller batch " +
        "or input. The remedies below for live tensors apply too.",
      "Setting PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0, as the message suggests, removes a safety " +
        "limit and can freeze the whole computer.",
    ],
    [
      /defaultcpuallocator|std::bad_alloc|(?<!outof)memoryerror|cannotallocatememory|oom[-_]kill/,
      "The computer's RAM ran out, not the GPU's memory",
      "If the message gives a size, check the shapes on the failing line against it. Otherwise " +
        "use fewer DataLoader workers, or cache less of your data. The remedies below for live " +
        "tensors apply to a CPU too.",
      "If it happens while a prediction is resampled or exported, the cause is usually the logits " +
        "of the whole scan. Chapter 8 shows how to do without them.",
    ],
    [
      /dataloaderworker.{0,40}(?:killed|exitedunexpectedly)|insufficientsharedmemory/,
      "A DataLoader worker was stopped",
      "This often means that the computer's RAM or shared memory ran out, not the GPU's memory. " +
        "Use fewer workers. In Docker, raise --shm-size.",
    ],
    [
      /_status_alloc_failed|_status_internal_error_(?:device|host)_allocation_failed/,
      "A CUDA library could not get memory",
      "cuBLAS and cuDNN take some memory outside PyTorch's allocator, so this error has no " +
        "figures. Usually the GPU was already full.",
      CHECK_THE_GPU,
    ],
    [
      /(?:cublas|cudnn)_status_(?:not_init|internal|exec)|findavalidcudnnalgo|unabletofindanengine/,
      "A CUDA library failed, perhaps for lack of memory",
      "A full GPU can cause this error, but so can a bad index or mismatched versions. If a " +
        "much smaller batch works, the cause was memory. If not, run the same code on the CPU " +
        "for a clearer error.",
    ],
    [
      /(?:cuda|hip)(?:driver|runtime)?error(?:\(2\))?:outofmemory|cudaerrormemoryallocation/,
      "CUDA itself ran out of memory, and gave no figures",
      "This error does not come from PyTorch's allocator. At the start of a program, it usually " +
        "means that there was no room even for the CUDA context. Pinning too much RAM with " +
        "pin_memory can cause it too.",
      CHECK_THE_GPU,
    ],
    [
      /allocationondevice/,
      "The GPU's memory ran out, and this text has no figures",
      "This error comes from PyTorch's cudaMallocAsync allocator. If there are lines with figures " +
        "after it, paste them too. If not, start with the remedies below for live tensors.",
      CHECK_THE_GPU,
    ],
    [
      /oomwhenallocatingtensor|resource_?exhausted/,
      "This looks like an error from TensorFlow or JAX",
      "This page reads only PyTorch's messages.",
    ],
    [
      /outofmemory|totalcapaci?ty|alreadyallocated|allocatedbypytorch/,
      "This looks like part of an out-of-memory error",
      'Paste the whole message, with the words "Tried to allocate" and all the figures after them.',
    ],
    [
      /^/,
      "No out-of-memory message was found in this text",
      'Look near the end of the traceback for the line with "CUDA out of memory. Tried to ' +
        'allocate", and paste all of it. The examples show what it looks like.',
    ],
  ];

  return (text) => {
    const [, title, ...reasons] = KINDS.find(([pattern]) => pattern.test(text));
    return { title, reasons };
  };
})();
