from benchmarks.comparison import reply_figures, write_figures


def test_changed_texts_are_found_with_few_false_alarms(data):
    changed_and_different, changed_and_same, false_alarms = reply_figures(data)

    assert changed_and_different.value >= 30
    assert changed_and_same.value <= 1
    assert false_alarms.value <= 5


def test_correct_runs_seldom_differ_and_a_wrong_run_mostly_does(data):
    both_correct, _, one_correct, _ = write_figures(data)

    assert both_correct.value <= 30
    assert one_correct.value >= 90
