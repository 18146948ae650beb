"""The Triton back end: `programs` holds the kernels, `form` shapes them, and `launch` runs them."""
