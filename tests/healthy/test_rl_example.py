import re


def test_the_rl_example_learns_from_its_job_file(lab):
    done = lab.cli("submit", "-f", "examples/rl/job.yaml")
    rewards = [float(reward) for reward in re.findall(r"^step \d+ reward (\S+)", done.stdout, re.MULTILINE)]
    assert len(rewards) == 30 and rewards[0] < 0.3 and rewards[-1] > 0.8
