from raybootstrap.core.jobs import log_lines
from raybootstrap.onhost.jobs import log_segments


def read_all(folder, offset=0):
    texts = []
    while (news := log_segments.read(folder, offset))[0]:
        texts += [record["text"] for record in news[0]]
        offset = news[1]
    return texts, offset


def test_a_log_keeps_its_start_and_its_end_and_a_follower_misses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(log_segments, "PART_BYTES", 500)
    writer, followed, offset = log_segments.Writer(tmp_path), [], 0
    for number in range(1000):
        writer.append([log_lines.record(str(number), "driver")])
        texts, offset = read_all(tmp_path, offset)
        followed += texts

    kept, end = read_all(tmp_path)
    [gap] = [index for index, text in enumerate(kept) if "were dropped" in text]
    assert followed == list(map(str, range(1000))) and end == offset == log_segments.end(tmp_path)
    assert kept[:gap] == followed[:gap] and kept[gap + 1 :] == followed[gap + 1 - len(kept) :]
    assert len(list(tmp_path.iterdir())) == log_segments.MOST_PARTS


def test_the_oldest_logs_go_first_and_outputs_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(log_segments, "CLUSTER_BYTES", 2500)
    folders = [tmp_path / str(number) for number in range(4)]
    for folder in folders:
        (folder / "work").mkdir(parents=True)
        log_segments.Writer(folder).append([log_lines.record("x" * 1000, "driver")])
    log_segments.prune(folders)
    assert ["deleted" in read_all(folder)[0][0] for folder in folders] == [True, True, False, False]
    assert all((folder / "work").exists() for folder in folders)
