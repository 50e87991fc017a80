from raybootstrap.core.wording import and_more


def test_a_list_that_was_cut_short_ends_with_a_count():
    assert and_more(1200) == " and 1,200 more"
    assert and_more(2, "\n  ", "hosts") == "\n  and 2 more hosts"


def test_a_whole_list_has_no_such_end():
    assert and_more(0) == and_more(-3, "; ", "hosts") == ""
