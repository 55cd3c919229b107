import ctypes
import threading

import numpy as np

from spmd.kernels.runtime.abi import STEPPING, KernelFunction
from spmd.kernels.runtime.pool import FOLLOW, LEAD, Pool


def test_a_step_that_starts_as_a_follower_gives_up_still_wakes_it():
    """The kernels are Python functions here, so that the follower can be held at that moment."""
    entered, may_leave, stepping = threading.Semaphore(0), threading.Event(), []

    def follow(*_):
        entered.release()
        may_leave.wait()

    kernels = {LEAD: KernelFunction(lambda *_: None), FOLLOW: KernelFunction(follow)}
    addresses = {role: ctypes.cast(each, ctypes.c_void_p).value for role, each in kernels.items()}
    pool, nothing = Pool(addresses, 2, 64), np.zeros(1, np.int64)
    (wake,) = pool._wake
    wake.set = lambda set=wake.set: (stepping.append(pool._state[0, STEPPING]), set())
    try:
        pool.step(nothing, nothing)
        assert entered.acquire(timeout=30)
        pool.step(nothing, nothing)
        may_leave.set()
        assert entered.acquire(timeout=30)
        assert stepping == [1, 1]  # or a follower could give up before the leader has begun
    finally:
        may_leave.set()
        pool.close()
