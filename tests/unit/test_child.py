import pytest

from tfrig_ps.child import thread_environment


@pytest.mark.parametrize(("cpus", "threads", "inter_op"), [(0.5, 1, 8), (1, 1, 8), (1.5, 2, 8), (24, 24, 24)])
def test_thread_pools_follow_the_allowance_with_enough_inter_op_threads_not_to_deadlock(cpus, threads, inter_op):
    assert thread_environment(cpus) == {
        "TF_NUM_INTRAOP_THREADS": str(threads),
        "OMP_NUM_THREADS": str(threads),
        "TF_NUM_INTEROP_THREADS": str(inter_op),
    }
