"""Descriptions differ in the keys that both have, floats only beyond rounding."""


def test_floats_need_only_be_close_and_all_else_must_be_equal():
    from fastai_dist.common.compare import differences

    expected = {"lr": [0.1, float("nan")], "size": 10**9, "name": "a", "only here": 1}
    assert differences(expected, {"lr": [0.1 + 1e-9, float("nan")], "size": 10**9, "only there": 1}) == []
    found = differences(expected, {"lr": [0.1], "size": 10**9 + 1, "name": None})
    assert [difference.key for difference in found] == ["lr", "size", "name"]
    assert found[0].first_mismatch()[1] == "nothing more" and found[2].first_mismatch() == ("a", None)


def test_a_long_list_is_abbreviated():
    from fastai_dist.common.wording import abbreviate

    assert [abbreviate(letters) for letters in ("", "abc", "abcde")] == ["", "a, b, c", "a, b, c and 2 more"]
