import os
import shutil
import tempfile

# Before torch or DeepSpeed is imported, here or in a rank.
os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
os.environ.pop("FREESTEP", None)
RECORDS = os.environ["FREESTEP_RECORDS"] = tempfile.mkdtemp()


def pytest_unconfigure():
    shutil.rmtree(RECORDS)
