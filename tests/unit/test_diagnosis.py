"""Which rank is odd, from made-up stacks."""

from raybootstrap.onhost.stacks.diagnosis import diagnose

C10D = "/env/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"
JOB = {"id": "job-1", "launcher": "torch", "exited": [3]}


def waits(line):
    return [[C10D, 9, "all_reduce"], ["train.py", line, "<module>"]]


def works(line):
    return [["train.py", line, "<module>"]]


def verdict(*stacks, counts=None, size=None):
    """A stack for each rank, on a host of its own; or several, one for each look."""
    size = size or len(stacks)
    hosts = {f"h{rank}": "" for rank in range(size)}

    def report(rank):
        entry = counts and {"collective_seq_id": counts[rank], "profiling_name": "nccl:all_reduce", "input_sizes": []}
        seen = stacks[rank] if isinstance(stacks[rank], tuple) else [stacks[rank]] * 3
        env = {
            "RANK": str(rank),
            "WORLD_SIZE": str(size),
            "RAYBOOTSTRAP_HOSTS": str(dict.fromkeys(hosts, 1)).replace("'", '"'),
        }
        process = {"pid": 9, "parent": 1, "name": "python", "stopped": False, "kernel_wait": "", "source": {}}
        return {**process, "env": env, "looks": [{"threads": [stack], "collective": entry} for stack in seen]}

    def ask(operation, arguments):
        reports = {host: [report(rank)] if rank < len(stacks) else [] for rank, host in enumerate(hosts)}
        return reports if operation == "stacks.stack_reader.gather" else {}

    return [(one["code"], one["hosts"]) for one in diagnose(ask, JOB, "h0", hosts)["findings"]]


def test_of_two_ranks_the_one_that_does_not_wait_is_odd():
    assert verdict(works(5), waits(8)) == [("odd-rank", ["h0"])]
    assert verdict(waits(5), waits(8)) == [("no-odd-rank", [])]


def test_a_rank_that_ran_ahead_or_waits_alone_is_odd():
    assert verdict(waits(8), waits(12), waits(8)) == verdict(works(9), waits(8), works(9)) == [("odd-rank", ["h1"])]
    assert verdict(waits(8), waits(8), waits(8), counts=[40, 40, 41]) == [("odd-rank", ["h2"])]


def test_a_rank_that_spins_is_odd_and_a_job_that_moves_is_not():
    spins = (works(3), works(4), works(3))
    assert verdict(waits(8), spins, waits(8)) == [("odd-rank", ["h1"])]
    assert verdict(spins, spins, waits(8)) == [("job-at-work", [])]


def test_a_rank_that_is_gone_is_named_and_the_rest_are_not():
    assert verdict(waits(8), waits(8), works(2), size=4) == [("rank-missing", ["h3"])]
