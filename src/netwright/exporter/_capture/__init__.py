"""Stage 1: a module, `Net`, Caffe2 net or path, and samples, to a float graph and batches."""
