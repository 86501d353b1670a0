"""A pytest plugin that ends a worker whose CUDA context has faulted, so that xdist starts a sound one.

After an illegal access, every later call in that process would fail too, and hide which tests are really at fault.
"""

import os
import sys


def pytest_runtest_logfinish():
    torch = sys.modules.get("torch")
    if "PYTEST_XDIST_WORKER" in os.environ and torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
