from raybootstrap.onhost.controller.ray_executors import InOrder


def test_a_batch_that_overtakes_another_waits_for_it():
    batches = InOrder()
    assert batches.take(1, ["last line", "exit"]) == []
    assert batches.take(0, ["first line"]) == ["first line", "last line", "exit"]
    assert batches.take(2, ["closed"]) == ["closed"]


def test_what_has_arrived_is_kept_if_the_host_is_lost():
    batches = InOrder()
    batches.take(1, ["last line"])
    assert batches.take(None, ["lost"]) == ["last line", "lost"]
