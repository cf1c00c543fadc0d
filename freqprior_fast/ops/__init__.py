"""One op a file: its torch definition and the choice of kernel. Only this layer touches the kernels."""
