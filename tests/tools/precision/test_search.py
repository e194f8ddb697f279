"""The search, where noise adds exactly."""

from shims.tools.precision.search import Change, cheapest


def searched(changes, enough):
    trials = []

    def meets(chosen):
        trials.append(chosen)
        return sum(change.gain for change in chosen) >= enough

    found = cheapest([Change(str(number), False, *each) for number, each in enumerate(changes)], meets)
    return found and [change.name for change in found], len(trials)


def test_it_prefers_gain_for_cost_to_gain():
    assert searched([(10, 100), (6, 1), (5, 1)], 10)[0] == ["1", "2"]


def test_it_drops_what_a_later_change_makes_needless():
    assert searched([(1, 1), (1, 2), (10, 100)], 11)[0] == ["0", "2"]


def test_it_changes_nothing_if_that_suffices_and_gives_up_if_nothing_does():
    assert searched([(1, 1)], 0) == ([], 1)
    assert searched([(1, 1)] * 3, 4)[0] is None


def test_the_trials_are_logarithmic_in_the_values():
    chosen, trials = searched([(1, 1)] * 1000, 300)
    assert len(chosen) == 300
    assert trials <= 20
