"""These tests run on whichever accelerator DeepSpeed finds. tests/gpu/run starts them."""

import os

os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
