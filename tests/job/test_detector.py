"""The watchdog's rules."""

import pytest

from podling.job.watchdog.detector import CollectiveLaunch, HangDetector, JobError, Replica
from podling.job.watchdog.membership import Member

STEP = CollectiveLaunch(1, 1, "train.py:9")


def replica(rank, launches, doing="running", reason=""):
    member = Member(rank, "ab"[rank // 2], "", 0, {})
    return Replica(member, len(launches), launches, f"train.py:{20 + rank}", doing, reason)


def review(replicas, *times):
    warnings = []
    detector = HangDetector(timeout=60, stall_timeout=1800, warn=warnings.append)
    for now in times:
        detector.review(replicas, now)
    return detector.agreed, warnings


def test_it_agrees_as_far_as_all_have_come():
    assert review([replica(0, [STEP] * 3), replica(1, [STEP] * 2)], 0, 10**6) == (2, [])


def test_different_collectives_name_ranks_hosts_and_lines():
    other = CollectiveLaunch(2, 2, "train.py:12")
    replicas = [replica(rank, [STEP, other if rank == 2 else STEP]) for rank in range(3)]
    table = "step 2:\n  ranks 0, 1 on a: .*train.py:9\n  rank 2 on b: .*train.py:12\n"
    with pytest.raises(JobError, match=table):
        review(replicas, 0)


def test_equal_collectives_of_different_inputs_get_one_warning():
    agreed, warnings = review(
        [replica(0, [STEP] * 2), replica(1, [CollectiveLaunch(1, 2, "x")] * 2)], 0
    )
    assert (agreed, len(warnings)) == (2, 1)


def test_one_that_has_finished_early_is_named_at_once():
    with pytest.raises(JobError, match="rank 1 on a: finished after 1 steps"):
        review([replica(0, [STEP] * 2, "device"), replica(1, [STEP], "finished")], 0)


def test_a_deadlock_ends_at_the_timeout():
    replicas = [replica(0, [STEP], "device"), replica(1, [], "host", "rendezvous 'x'")]
    assert review(replicas, 0, 60) == (0, [])
    with pytest.raises(JobError, match=r"rank 1 on a: waiting in rendezvous 'x' at train\.py:21"):
        review(replicas, 0, 61)


@pytest.mark.parametrize("doing", ["running", "compiling"])
def test_a_busy_rank_gets_a_warning_and_then_the_stall_timeout(doing):
    replicas = [replica(0, [STEP], "device"), replica(1, [], doing)]
    (warning,) = review(replicas, 0, 61, 1800)[1]
    assert "train.py:21" in warning
    with pytest.raises(JobError, match="PODLING_STALL_TIMEOUT"):
        review(replicas, 0, 1801)


@pytest.mark.parametrize("waiting", ["host", "finished"])
def test_one_may_work_for_hours_while_the_others_wait_on_the_host(waiting):
    assert review([replica(0, [STEP]), replica(1, [STEP], waiting)], 0, 10**5) == (1, [])


def test_hosts_must_agree_on_the_tiles_that_they_share():
    def host(rank, tile, digest):
        return replica(rank, [CollectiveLaunch(1, 1, "train.py:9", [(tile, "a tensor", digest)])])

    assert review([host(0, "top", 5), host(1, "bottom", 6), host(2, "top", 5)], 0) == (1, [])
    with pytest.raises(JobError, match="rank 1 on a and rank 2 on b give different values"):
        review([host(0, "top", 5), host(1, "bottom", 6), host(2, "bottom", 5)], 0)
