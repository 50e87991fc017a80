"""A real optimizer's steps reach the snapshots."""

# By names and pauses, each file is a save. The first attempt fails between the two files of its second.
IN_PIECES = """
    import glob, os, time, torch
    if os.environ["RAYBOOTSTRAP_ATTEMPT"] != "0":
        raise SystemExit(print("found", *sorted(glob.glob("*.pt"))))
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)

    def work(trains):
        for _ in range(28):
            optimizer.step() if trains else None
            print("works"), time.sleep(0.25)

    work(True), torch.save(1, "w2_20.pt"), work(False), torch.save(1, "w3_20.pt")
    work(True), torch.save(2, "w2_40.pt"), work(False), os._exit(1)
"""


def test_files_with_no_step_between_them_are_one_save(lab):
    job = lab.detach(IN_PIECES, "--launcher=node", "--hosts=gpu01", "--max-restarts=1")
    log = lab.cli("logs", "-f", job).stdout
    assert "found w2_20.pt w3_20.pt\n" in log, log
