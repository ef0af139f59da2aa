import socket
import tempfile

import pytest

from ds_mps.watchdog import board, mesh
from ds_mps.watchdog.board import Activity
from ds_mps.watchdog.judge import Judge, Peer

IDLE, STUCK = Activity(2, "broadcast", False), Activity(3, "all_reduce", True)


def judge_of(peers):
    return Judge(0, [Peer(rank, f"mac{rank}") for rank in range(1, peers + 1)], limit=30)


def let_pass(judge, seconds, activity, heartbeats):
    """Returns the lines that were reported, by the second."""
    reports = {}
    for second in range(1, seconds + 1):
        for rank, waiting in heartbeats.items():
            judge.hear(rank, {"waiting": waiting})
        judge.advance(1, activity)
        if report := judge.waiting_report():
            reports[second] = report
    return reports


def leave(judge, rank):
    judge.hear(rank, {"ending": ""})
    judge.hang_up(rank)


def test_silence_is_a_loss_only_after_the_limit():
    judge = judge_of(2)
    let_pass(judge, 1, IDLE, {1: "", 2: ""})
    let_pass(judge, 29, IDLE, {1: ""})
    assert judge.loss is None
    let_pass(judge, 1, IDLE, {1: ""})
    assert "Rank 0 stops after broadcast: rank 2 on mac2 has not answered for 30 s" in judge.obituary()


def test_long_wait_names_the_busy_rank_at_doubling_intervals():
    judge = judge_of(2)
    reports = let_pass(judge, 300, STUCK, {1: "all_reduce", 2: ""})
    assert judge.loss is None
    assert list(reports) == [31, 61, 121, 241]
    assert "has waited 60 s in all_reduce for rank 2 on mac2, alive" in reports[61]


def test_ranks_that_all_wait_are_told_where_each_is():
    reports = let_pass(judge_of(1), 31, STUCK, {1: "barrier"})
    assert "in all_reduce; rank 1 on mac1 is in barrier" in reports[31]


def test_many_short_waits_are_not_one_long_one():
    judge = judge_of(1)
    leave(judge, 1)
    for changes in range(100):
        judge.advance(1, Activity(changes, "all_reduce", True))
        assert (judge.loss, judge.waiting_report(), judge.heartbeat()) == (None, None, {"waiting": ""})


def test_rank_that_left_is_missed_only_when_all_who_remain_are_stuck():
    judge = judge_of(2)
    leave(judge, 2)
    let_pass(judge, 1000, STUCK, {1: ""})
    let_pass(judge, 115, STUCK, {1: "all_reduce"})
    assert judge.loss is None
    let_pass(judge, 10, STUCK, {1: "all_reduce"})
    assert "rank 2 on mac2 left the job" in judge.obituary()


def test_rank_that_stops_because_of_another_is_not_the_one_blamed():
    judge = judge_of(2)
    judge.hear(1, {"lost": 2, "cause": "has not answered for 30 s"})
    judge.hang_up(1)
    assert "rank 2 on mac2 has not answered" in judge.obituary()


@pytest.mark.parametrize(("ending", "lost"), [("KeyError", True), ("", False)])
def test_rank_that_hangs_while_exiting_is_lost_only_if_it_failed(ending, lost):
    judge = judge_of(1)
    judge.hear(1, {"ending": ending})
    let_pass(judge, 31, IDLE, {1: ""})
    assert (judge.loss is not None) == lost


def test_board_follows_overlapping_waits():
    with tempfile.TemporaryFile() as page:
        page.truncate(board.SIZE)
        writer, reader = board.Board(page.fileno()), board.Board(page.fileno())
    assert reader.read() == Activity(0, "", False)
    writer.note("begun before the watchdog", False)
    writer.note("all_reduce", True)
    writer.note("recv", True)
    writer.note("recv", False)
    assert reader.read() == Activity(4, "all_reduce", True)
    writer.note("all_reduce", False)
    assert reader.read() == Activity(5, "all_reduce", False)


def test_stray_connections_do_not_keep_a_rank_out():
    greeting = b"the right greeting"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        silent, wrong, rank = (socket.create_connection(listener.getsockname()) for _ in range(3))
        with silent, wrong, rank:
            wrong.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            rank.sendall(greeting + b"first message")
            links = mesh._answer(listener, {greeting: 1}, seconds=30)
            with links.pop(1) as link:
                assert (link.recv(100), links) == (b"first message", {})
